"""The sections that say how a round goes: the cohort, the steps, and what is measured."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from auxfed_common.settings.base import (
    CHOSEN_AT_START,
    AbsolutePath,
    Affects,
    BatchSize,
    Count,
    Fraction,
    KindSettings,
    Names,
    NonNegative,
    Positive,
    Probability,
    Settings,
    is_reference,
    listed,
    one_of,
)

Spread = Annotated[float, Field(ge=0, le=10)]


def _one_if_equal(counts: int | list[int]) -> int | list[int]:
    return counts[0] if isinstance(counts, list) and len({*counts}) == 1 else counts


Work = Annotated[Count | Annotated[list[Count], Field(min_length=1)], AfterValidator(_one_if_equal)]
"""A number of steps or epochs, or a list of them that is dealt to the clients in turn."""

SAMPLINGS = ("uniform", "poisson", "by_size", "power_of_choice")
METRICS = (
    *("auroc", "average_precision", "f1", "balanced_accuracy", "iou"),
    *("perplexity", "token_accuracy", "mae", "r2"),
)
"""The built-in metrics of held-out examples, besides the loss and the accuracy."""


class CohortSettings(Settings):
    """How many clients take part in a round, and how their updates are weighted."""

    size: Count | Literal["all"] = "all"
    """The number of clients in a round. Under Poisson sampling it is the mean."""
    sampling: Annotated[str, one_of(*SAMPLINGS)] | None = None
    """How the cohort is drawn. The default is `poisson` under privacy, and otherwise `uniform`.

    - `uniform` draws exactly `size` clients, without replacement.
    - `poisson` lets each client join by chance.
    - `by_size` draws one client after another, in proportion to their examples among those left.
    - `power_of_choice` draws `candidates` by size, and takes those with the highest loss at the
      global model (Cho, Wang and Joshi). Each candidate is sent the weights and scores all its
      examples, in an exchange that is counted.
    - `module:function` names your own selector, which runs on the coordinator and is given
      `auxfed.Candidates`.

    The two that draw by size average their cohort equally, since weighting by size again would
    minimise another loss. SCAFFOLD and FedDyn, whose state is a mean over all the examples, are
    therefore refused with them if the clients' sizes differ. Client-level privacy is refused with
    the last three. Example-level privacy allows a selector that reads no loss, and then needs
    `privacy.noise_multiplier` in place of `privacy.epsilon`.
    """
    weighting: Literal["examples", "uniform"] = "examples"
    """Whether clients weigh as much as their examples, or all the same. Client-level privacy and
    robust rules always weigh them the same."""
    extra: Annotated[int, Field(ge=0, le=10**9)] = 0
    """Over-selection: a round asks this many more clients, and keeps the first to answer.

    Ties go by a seeded draw. What was sent to the others is counted, and the record `unused` says
    how many they were. If the algorithm has a probe, the race is for that: its winners take the
    steps, and its losers are left out of g_f.
    """
    candidates: Count | None = None
    """How many clients `power_of_choice` asks for their loss. By default it is twice as many as the
    round needs."""
    args: dict[str, JsonValue] = {}
    """More arguments for your own selector."""

    @property
    def favours_large(self) -> bool:
        """Whether clients are drawn in proportion to their examples, and so averaged equally."""
        return self.sampling in ("by_size", "power_of_choice")


class AsynchronySettings(Settings):
    """Rounds that don't wait: how many clients are at work, and how many arrivals make a round."""

    concurrency: Count | None = None
    """M, the number of clients at work. Setting this and `buffer` turns asynchrony on."""
    buffer: Count | None = None
    """B, the number of arrivals that make a round."""
    staleness_exponent: Annotated[float, Field(ge=0, le=100)] = 0.5
    """e. An update that is τ rounds late counts (1 + τ)^−e."""
    max_staleness: Annotated[int, Field(ge=0)] | None = None
    """Updates that are more rounds late than this are discarded. By default none is."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.concurrency) != bool(self.buffer):
            raise ValueError("asynchrony.concurrency and asynchrony.buffer go together; set both")
        return self

    @property
    def is_on(self) -> bool:
        return self.buffer is not None


class Schedule(KindSettings):
    """A factor on a step size, for each round or each local step. A bare name stands for `kind`."""

    kind: Literal["constant", "cosine", "linear", "step", "inverse_sqrt"] = "constant"
    """The shape of the factor after the warm-up."""
    unit: Literal["round", "step"] = "round"
    """Whether the factor moves in each round or, for `local.schedule`, in each local step.

    With `step`, `warmup` and `every` count steps, while `rounds` still counts rounds. Step k of
    round t is number (t − 1)·K + k, whichever rounds a client has missed.
    """
    warmup: Annotated[int, Field(ge=0)] = 0
    """The rounds, or steps, of linear growth at the start. More than the run has are refused,
    unless `rounds` covers them."""
    rounds: Annotated[Count | None, CHOSEN_AT_START] = None
    """The round in which `cosine` and `linear` end, by default the run's last.

    Extending a run doesn't move it, so a run whose factor has ended at 0 can't be extended.
    """
    final: NonNegative = 0.0
    """The factor at which `cosine` and `linear` end."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.99
    """What `step` multiplies the factor by."""
    every: Count = 1
    """The rounds, or steps, between those multiplications."""
    milestones: Annotated[list[Count], BeforeValidator(listed)] = []
    """The rounds, or steps, after which the factor is multiplied by `rate`, as in PyTorch's
    `MultiStepLR`. They count from the run's start, whatever the warm-up. With milestones, `kind` is
    `step`, and `rate` is 0.1 unless it is given."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_milestones(cls, values: Any) -> Any:
        has_milestones = isinstance(values, dict) and values.get("milestones")
        return {"kind": "step", "rate": 0.1} | values if has_milestones else values

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.milestones and (self.kind != "step" or self.every != 1):
            raise ValueError("schedule.milestones: they are for kind step, in place of every")
        return self

    @property
    def ends(self) -> bool:
        """Whether the factor reaches `final` after `rounds`."""
        return self.kind in ("cosine", "linear")

    def factors(self, round: int, steps: int | None) -> list[float]:
        """Returns the factor for each of a round's `steps`, or the one for them all."""
        if self.unit == "round" or not steps:
            return [self.factor(round)]
        first = (round - 1) * steps + 1
        return [self.factor(number, steps) for number in range(first, first + steps)]

    def factor(self, number: int, per_round: int = 1) -> float:
        """Returns the factor of a round or a step. They count from 1."""
        if number <= self.warmup:
            return number / self.warmup
        done = number - self.warmup - 1
        progress = min(1, done / max(1, (self.rounds or 0) * per_round - self.warmup))
        passed = sum(milestone < number for milestone in self.milestones)
        return {
            "constant": 1.0,
            "cosine": self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2,
            "linear": self.final + (1 - self.final) * (1 - progress),
            "step": self.rate ** (passed if self.milestones else done // self.every),
            "inverse_sqrt": 1 / math.sqrt(done + 1),
        }[self.kind]


class LocalSettings(Settings):
    """The clients' local steps."""

    steps: Work | None = None
    """K, the number of steps that a client takes in a round. It is 10 unless `epochs` is set. A
    list is dealt to the clients in turn.

    Each step has a full batch, with a new shuffle whenever the client's data runs out.
    """
    epochs: Work | None = None
    """In place of `steps`, the number of passes that a client makes over its examples in a round.
    A list is dealt to the clients in turn.

    An epoch ends on a short batch, and a lone last example joins the batch before it.
    """
    batch_size: BatchSize = 32
    """The examples in a step. A smaller client uses all that it has."""
    accumulate: Count = 1
    """The number of micro-batches of `batch_size` that make one step.

    Each weighs as much as its examples or, under a loss of the whole batch, its targets. BatchNorm,
    and a loss that compares examples, see one micro-batch at a time. An algorithm's own
    `train_client` or `personalise` gets whole batches, and one that reads a step's batch, such as
    MOON, is refused.
    """
    split_probe: Annotated[bool | None, CHOSEN_AT_START] = None
    """Whether a probe goes through the model in batches of `batch_size`.

    It always does under `accumulate`. By default it also does for text, and under a built-in loss
    for a model without BatchNorm that has a million activations for each example, or 4,096 and an
    embedding.
    """
    lr: Positive | Literal["auto", "own"] = 0.03
    """η, the local step size. `auto` lets AuxMOM tune it during the run. `own` keeps that of an
    optimizer of yours, and is then the default."""
    schedule: Schedule = Field(default_factory=Schedule)
    optimizer: Annotated[str, one_of("sgd", "adam", "adamw", "rmsprop", "muon")] = "sgd"
    """The local optimizer.

    `muon` is Muon for the hidden matrices, and AdamW for embeddings, the head and all vectors. With
    B ← β·B + G, it takes five Newton-Schulz steps from G + β·B, and multiplies the result by
    √max(1, rows/columns). It computes in the run's type, whereas `torch.optim.Muon` computes in
    bfloat16.

    `module:function` names a function that takes the model and returns a `torch.optim` optimizer,
    or a list of them, with any weight decay of its own. A class such as `torch.optim:RAdam` will do
    too. If you set `lr`, it replaces the first group's, and the other groups keep their ratios.
    `schedule`, `clip` and `state` apply as usual. LBFGS needs an algorithm with its own
    `train_client`.
    """
    momentum: Fraction = 0.0
    """The momentum of `sgd`, `rmsprop` or `muon`. For `muon` it is 0.95 unless it is set."""
    nesterov: bool = False
    """Whether SGD's momentum takes Nesterov's form, as in `torch.optim.SGD`."""
    alpha: Fraction = 0.99
    """RMSprop's smoothing constant, as in `torch.optim.RMSprop`."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay rates of Adam's two moments, for `adam`, `adamw` and `muon`."""
    eps: Positive = 1e-8
    """What an adaptive optimizer adds to its denominator."""
    adamw_factor: Positive = 1.0
    """The factor on η for the weights that AdamW takes under `muon`."""
    weight_decay: NonNegative = 0.0
    """The weight decay. It is part of f and of every h_i, except under `adamw` and `muon`, which
    decouple it."""
    no_decay: Names = []
    """Patterns such as `*.bias`, for the weights that don't decay."""
    clip: Positive | None = None
    """A bound on the norm of a client's corrected gradient."""
    state: Literal["reset", "keep"] = "reset"
    """Whether a client's optimizer starts anew in each round, or keeps its state."""
    sampling: Literal["shuffle", "replacement", "stream"] = "shuffle"
    """How a client draws its batches. For text the default is `stream`.

    `shuffle` starts a new shuffle in each round, and `replacement` draws with replacement. Under
    `stream`, each round goes on where the client's last one stopped, so it sees every example once
    before it sees any twice.
    """

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("local.steps and local.epochs are both set; set one of them to null")
        if self.schedule.unit == "step" and (self.epochs or self.differs_by_client):
            raise ValueError("local.schedule.unit: step needs local.steps, as one number")
        if self.accumulate > 1 and self.batch_size == "full":
            raise ValueError("local.accumulate: it needs a number for local.batch_size")
        if self.lr == "own" and not is_reference(self.optimizer):
            raise ValueError("local.lr: own is for an optimizer that is named as module:function")
        for key in ("momentum", "weight_decay"):
            if is_reference(self.optimizer) and getattr(self, key):
                raise ValueError(f"local.{key}: give it to the optimizer in {self.optimizer}")
        if self.momentum and self.optimizer in ("adam", "adamw"):
            raise ValueError(
                f"local.momentum is for sgd, rmsprop and muon; {self.optimizer} takes local.betas"
            )
        if self.nesterov and not (self.optimizer == "sgd" and self.momentum):
            raise ValueError("local.nesterov: it needs local.optimizer: sgd, and local.momentum")
        return self

    @property
    def work(self) -> list[int]:
        """The steps or the epochs that are dealt to the clients in turn."""
        given = self.steps or self.epochs or []
        return [given] if isinstance(given, int) else given

    @property
    def differs_by_client(self) -> bool:
        return len(self.work) > 1

    @property
    def common_steps(self) -> int | None:
        """K, if every client takes as many steps."""
        return self.steps if isinstance(self.steps, int) else None

    @property
    def nominal_lr(self) -> float:
        """η, or else a small one, for the checks that come before it is known."""
        return 1e-3 if isinstance(self.lr, str) else self.lr

    def factors(self, round: int) -> list[float]:
        """Returns the schedule's factor for each of a round's steps, or the one for them all."""
        return self.schedule.factors(round, self.common_steps)


class SyncSettings(Settings):
    """Streaming DiLoCo, in which the model is synchronised a fragment at a time."""

    fragments: Count = 1
    """P, the number of fragments, which must divide `local.steps`. These keys are for `fedavg`."""
    overlap_steps: Annotated[int, Field(ge=0)] = 0
    """τ, the steps that clients take while a fragment travels."""
    mix: Fraction = 0.0
    """a, the share of its own weights that a client keeps when a fragment arrives."""

    @property
    def is_on(self) -> bool:
        return self.fragments > 1 or bool(self.overlap_steps or self.mix)


class OuterSettings(Settings):
    """The coordinator's step, which applies a round's Δ to the global model."""

    optimizer: Literal["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"] = "lookahead"
    """The server optimizer. Any of them goes with any algorithm.

        lookahead   x ← x + α·Δ
        momentum    v ← β·v + Δ;  x ← x + α·v
        nesterov    v ← β·v + Δ;  x ← x + α·(Δ + β·v)
        adam        v ← β·v + (1 − β)·Δ;  u ← β₂·u + (1 − β₂)·Δ²;  x ← x + α·v/(√u + τ)
        yogi        as adam, with u ← u − (1 − β₂)·Δ²·sign(u − Δ²)
        adagrad     as adam, with u ← u + Δ²

    The last three are from Reddi et al. (2021). u starts at τ², and there is no bias correction.
    """
    alpha: Positive | None = None
    """α, the server's step size. The default is 1, or 0.01 for `adam`, `yogi` and `adagrad`."""
    beta: Fraction = 0.9
    """β, the decay of the momentum v."""
    beta2: Fraction = 0.99
    """β₂, the decay of the second moment u."""
    tau: Positive = 1e-3
    """τ, which is added to √u."""
    schedule: Schedule = Field(default_factory=Schedule)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.schedule.unit != "round":
            raise ValueError("outer.schedule.unit: the outer step is taken once a round")
        return self

    @property
    def is_adaptive(self) -> bool:
        return self.optimizer in ("adam", "yogi", "adagrad")


class EvaluationSettings(Settings):
    """When the global model is measured, and by what."""

    every: Count = 1
    """The rounds between evaluations. The last round is always evaluated."""
    train_examples: Count | Literal["all"] = 2048
    """The size of the fixed sample on which `train_loss` is measured."""
    metrics: list[Annotated[str, one_of("grad_norm", "drift", "accuracy", *METRICS)]] = []
    """More metrics to record, built in or your own as `module:name`.

    `grad_norm` is ‖∇f(x)‖ on all of f's data, and `drift` adds the records `drift` and
    `momentum_norm`. Each of the others is scored on every held-out split.
    """
    outputs: Literal["logits", "probabilities", "log_probabilities"] | None = None
    """What the model's outputs are. It is known for built-in models and losses, and otherwise a
    metric that depends on it asks for it."""
    by_client: Annotated[bool | None, CHOSEN_AT_START] = None
    """Whether each client is scored on its own examples in every evaluated round.

    The default is true if models or test sets are personal. Without it, clients are scored only
    with the final weights. Up to 10,000 natural clients then get every metric, if the run has a
    built-in or torchmetrics one. Otherwise the first 500 get their accuracy, on their own test
    examples or else on the test set reweighted to their labels. That estimate isn't made for
    clients with a shift, which need `partition.test_fraction`.
    """
    fine_tune_steps: Annotated[int, Field(ge=0, le=10**6)] = 0
    """The steps that a client takes on all its weights before it is scored.

    They are uncorrected, use a new local optimizer at `local.lr`, and aren't in the costs. Their
    result is then forgotten.
    """
    select: str | None = None
    """The metric that picks the best round, which is always read on the validation examples.

    Under `by_client` that is the `personal_validation_` score, unless you name the shared model's
    `validation_` score and there is one. The first of any rounds that tie is taken. Keeping the
    clients' own models of that round doubles their stored state.
    """
    better: Literal["higher", "lower"] | None = None
    """Which way that metric improves. Only a function of your own needs it."""
    patience: Annotated[Count | None, Affects.LENGTH] = None
    """Ends the run, as finished, after this many evaluations without a gain. A null is no gain.
    Without `select` it goes by the loss."""


class SystemSettings(Settings):
    """The clients' simulated devices and links.

    A speed that isn't given is infinite. A spread is the deviation of a logarithm.
    """

    examples_per_second: Positive | None = None
    """The median client's rate of gradients, in examples."""
    download_mbps: Positive | None = None
    """The median client's download speed, in megabits a second."""
    upload_mbps: Positive | None = None
    """The median client's upload speed, in megabits a second."""
    latency_seconds: NonNegative = 0.0
    """The median client's round trip."""
    speed_spread: Spread = 0.5
    """The standard deviation, across clients, of the logarithm of their speed."""
    link_spread: Spread = 0.5
    """The same for their bandwidth and latency."""
    dropout: Probability = 0.0
    """The chance that a client is absent from a round."""
    late_dropout: Probability = 0.0
    """The chance that a client which is present leaves after the probe, before its update."""
    deadline_seconds: Positive | None = None
    """How long the coordinator waits in each exchange."""
    trace: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    """A table of the clients' speeds, links and hours online."""
    trace_hours: Annotated[float, Field(ge=0.001, le=10**6)] = 24.0
    """The hours after which that table repeats."""
    budget_seconds: Annotated[Positive | None, Affects.LENGTH] = None
    """The run ends with the round in which the simulated clock reaches this, or after `rounds` if
    that is sooner."""

    @property
    def loses_updates(self) -> bool:
        return bool(self.dropout or self.late_dropout or self.deadline_seconds)

    @property
    def has_clock(self) -> bool:
        rates = self.examples_per_second, self.download_mbps, self.upload_mbps
        return any((*rates, self.latency_seconds, self.deadline_seconds, self.trace))
