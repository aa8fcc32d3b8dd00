"""Models that branch on a batch's whole numbers, as Hugging Face's do on an attention mask."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from paths import slow, traced_run
from support import run, same_bits, seeded, untimed

WORDS = "rounds=2 algorithm.name=fedavg local.steps=4 local.batch_size=3 execution.chunk_size=3"


def sentences(count, padded, seed):
    """Ids, of which this share of the rows ends in padding, and their labels."""
    rng = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 20, (count, 6), generator=rng)
    ids[torch.rand(count, generator=rng) < padded, 4:] = 0
    return TensorDataset(ids, torch.randint(3, (count,), generator=rng))


class Branching(nn.Module):
    """Its two branches compute different things, so a batch in the wrong one would show."""

    def __init__(self, question=lambda ids, table: (ids != 0).all()):
        super().__init__()
        self.table, self.head, self.question = nn.Embedding(20, 4), nn.Linear(4, 3), question

    def forward(self, ids):
        words = self.table(ids)
        return self.head(words.amax(1) if self.question(ids, self.table) else words.mean(1))


def assert_as_on_the_loop_engine(*words, **objects):
    own, taken = traced_run(WORDS, *words, **objects)
    loop = run(WORDS, *words, "execution.engine=loop execution.kernels=pytorch", **objects)
    close = {"rtol": 1e-10, "atol": 1e-10}
    torch.testing.assert_close(own.model.state_dict(), loop.model.state_dict(), **close)
    torch.testing.assert_close(untimed(own.history), untimed(loop.history), **close)
    return own, taken


MOSTLY_PADDED = [
    sentences(13, 0.9, 0),
    sentences(12, 0, 1),
    *(sentences(12, 0.9, n) for n in range(2, 12)),
]


@pytest.mark.parametrize(("kernels", "path"), [("pytorch", "graph"), ("256-bit", "kernels")])
def test_each_batch_takes_its_own_branch(kernels, path):
    objects = {"model": seeded(Branching), "train": MOSTLY_PADDED}
    _, taken = assert_as_on_the_loop_engine(f"execution.kernels={kernels}", **objects)
    assert taken[path] and 4 <= taken["loop"] <= 6


def test_a_worker_that_first_sees_the_other_branch_gives_the_same_bits(monkeypatch):
    from auxfed_client.workers.worker import Worker

    objects = {"model": seeded(Branching), "train": MOSTLY_PADDED}
    words = WORDS, "execution.chunk_size=1"
    knowing, begin = run(*words, **objects), Worker.begin

    def begin_anew(worker, training):
        worker.engine.forget()
        begin(worker, training)

    monkeypatch.setattr(Worker, "begin", begin_anew)
    assert same_bits(run(*words, **objects).model, knowing.model)


@pytest.mark.parametrize(
    "question",
    [
        lambda ids, table: ids.double().mean() > 0,
        lambda ids, table: (table.weight > -99).all(),
        lambda ids, table: torch.randint(1, 3, ()) > 0,
        lambda ids, table: ids.sum() % 2 == 0,
    ],
    ids=["rounded", "of the weights", "random", "as often one way as the other"],
)
def test_other_branches_leave_the_model_to_the_loop_engine(question):
    result = run(WORDS, model=seeded(lambda: Branching(question)), train=MOSTLY_PADDED)
    assert result.experiment.execution.engine == "loop"


def test_a_question_that_only_one_branch_may_ask_is_safe_for_the_other():
    def question(ids, table):
        ids = ids.clamp(max=19) if (ids > 19).any() else ids
        return (torch.arange(20)[ids] == 99).any()

    class Clamping(Branching):
        def forward(self, ids):
            return super().forward(ids.clamp(max=19)) * (1 + bool(question(ids, None)))

    data = [sentences(12, 1, seed) for seed in range(12)]
    data[1].tensors[0][:3, 0] = 25
    _, taken = assert_as_on_the_loop_engine(model=seeded(Clamping), train=data)
    assert taken["graph"] and taken["loop"]


class Classifier(nn.Module):
    def __init__(self, family):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 8, "vocab_size": 20, "pad_token_id": 0, "num_labels": 3}
        config = transformers.AutoConfig.for_model(family, **sizes)
        self.net = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, ids):
        return self.net(input_ids=ids, attention_mask=ids != 0).logits


@pytest.mark.parametrize("family", [slow("gpt2"), slow("bert")])
def test_hugging_faces_models_are_batched_with_padding(family):
    objects = {"model": seeded(lambda: Classifier(family)), "train": MOSTLY_PADDED}
    own, taken = assert_as_on_the_loop_engine(**objects)
    assert own.experiment.execution.engine == "batched" and taken["graph"]


@pytest.mark.slow
def test_a_padded_llama_takes_the_loop_engines_steps_on_kernels():
    """Its norms compute in float32 whatever its weights are."""
    objects = {"model": seeded(lambda: Classifier("llama")).float(), "train": MOSTLY_PADDED}
    own, taken = traced_run(WORDS, "dtype=float32 execution.kernels=256-bit", **objects)
    loop = run(WORDS, "dtype=float32 execution.engine=loop", **objects)
    torch.testing.assert_close(own.model.state_dict(), loop.model.state_dict(), rtol=0, atol=1e-5)
    assert taken["kernels"] > taken["loop"] > 0
