"""Hugging Face's models and PEFT's adapters, as they come. The models are tiny and random."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import plain
from auxfed import InputError, resume
from support import clients, run, same_bits, seeded, untimed, weights
from zoo import Lambda


def base():
    config = GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return seeded(lambda: GPT2LMHeadModel(config)).float()


def adapted():
    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(base(), adapters)


def texts(count):
    rng = torch.Generator().manual_seed(count)
    each = (torch.randint(11, (2 + n % 6,), generator=rng).tolist() for n in range(count))
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in each]


def padded(batch):
    return {
        key: pad_sequence([torch.tensor(text[key]) for text in batch], True, padding)
        for key, padding in {"input_ids": 0, "attention_mask": 0, "labels": -100}.items()
    }


@pytest.mark.parametrize("algorithm", ["fedavg", "auxmom"])
def test_lora_trains_as_in_plain_pytorch_and_peft_loads_it_back(algorithm, tmp_path):
    data, test = [texts(9), texts(5)], texts(13)
    words = f"algorithm.name={algorithm} algorithm.a=1 rounds=2 local.steps=2 local.batch_size=4"
    words += " loss=model dtype=float32 local.lr=1 model.save=trainable local.split_probe=false"
    result = run(words, out=tmp_path / "run", model=adapted, train=data, test=test)
    plain.assert_matches(result, adapted, data, lambda m, b: m(**b).loss, padded, tolerance=1e-6)

    saved, restored, batch = weights(tmp_path / "run"), adapted(), padded(test)
    assert saved and all("lora_" in name for name in saved)
    restored.load_state_dict(saved, strict=False)
    restored.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(base(), tmp_path / "adapter")
    logits = loaded(**batch).logits
    assert not logits.allclose(base().eval()(**batch).logits)
    by_token = functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
    assert result.history[-1]["test_loss"] == pytest.approx(by_token.item(), rel=1e-5)


def test_lora_on_torchs_attention_though_it_rewrites_frozen_weights():
    def make():
        def forward(m, x):
            return m.attention(x, x, x)[0][:, 0, :3]

        layer = seeded(lambda: torch.nn.MultiheadAttention(6, 2, batch_first=True))
        adapters = LoraConfig(r=2, target_modules=["attention"])
        return get_peft_model(Lambda(forward, attention=layer), adapters).double()

    data = clients([9, 5], (4, 6))
    result = run("algorithm.a=1 local.steps=2 local.batch_size=4", model=make, train=data)
    plain.assert_matches(result, make, data, plain.usual(functional.cross_entropy))


def test_unshifted_labels_under_the_default_loss_are_refused():
    with pytest.raises(InputError, match="Set loss: model"):
        run(model=adapted, train=[texts(9)])


def llama(rank=4):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    adapters = LoraConfig(r=rank, lora_alpha=6, target_modules=["q_proj", "up_proj"])
    return get_peft_model(seeded(lambda: LlamaForCausalLM(config)), adapters).double()


def gpt2():
    model = adapted().double()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def trained_alone(model, rank, dataset):
    """Three full-batch steps of SGD on a copy that has only the first `rank` of each adapter."""
    model = copy.deepcopy(model).train()
    for name, weight in model.state_dict().items():
        if "lora_" in name:
            (weight if "lora_A" in name else weight.T)[rank:] = 0
    optimizer = torch.optim.SGD(plain.trainable(model), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model(**padded(dataset)).loss.backward()
        optimizer.step()
    return model


DATA = [texts(6), texts(4), texts(5)]
SHARES = [6 / 15, 4 / 15, 5 / 15]
FEDAVG = "algorithm.name=fedavg loss=model local.lr=0.5 local.batch_size=full"


def after_each_round(make, *words):
    each = (run(FEDAVG, *words, f"rounds={n}", model=make, train=DATA) for n in (1, 2))
    return [result.model for result in each]


def mean_of_merged(start, ranks):
    each = [merged(trained_alone(start, rank, own)) for rank, own in zip(ranks, DATA, strict=True)]
    return {name: plain.merged([own[name] for own in each], SHARES) for name in each[0]}


@pytest.mark.parametrize(
    "make, words, ranks",
    [
        (llama, "lora.aggregate=exact", [4, 4, 4]),
        (gpt2, "lora.aggregate=exact lora.ranks=[2,8] execution.engine=loop", [2, 8, 2]),
        (llama, "lora.aggregate=stack lora.ranks=[1,4,2] execution.engine=loop", [1, 4, 2]),
        (llama, "lora.frozen_a=true execution.engine=loop", [4, 4, 4]),
        (lambda: llama(8), "lora.aggregate=svd lora.ranks=[2,3] execution.engine=loop", [2, 3, 2]),
    ],
    ids=["exact", "exact by rank", "stack", "frozen A", "svd with room"],
)
def test_the_merged_weights_are_the_mean_of_the_clients_merged_weights(make, words, ranks):
    first, second = after_each_round(make, words)
    expected = mean_of_merged(first, ranks)
    assert max((expected[name] - t).abs().max() for name, t in merged(first).items()) > 1e-4
    # Hugging Face's losses and norms compute in float32.
    torch.testing.assert_close(merged(second), expected, rtol=0, atol=1e-7)


def test_the_plain_mean_is_not_that_and_takes_each_weight_from_its_holders():
    first, second = after_each_round(llama, "lora.ranks=[1,4] execution.engine=loop")
    each = [
        trained_alone(first, rank, own).state_dict()
        for rank, own in zip([1, 4, 1], DATA, strict=True)
    ]
    for name, found in second.state_dict().items():
        if "lora_A" in name:
            torch.testing.assert_close(
                found[0], plain.merged([own[name][0] for own in each], SHARES), rtol=0, atol=1e-7
            )
            torch.testing.assert_close(found[1:], each[1][name][1:], rtol=0, atol=1e-7)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            merged(second), mean_of_merged(first, [1, 4, 1]), rtol=0, atol=1e-6
        )


def test_clients_pay_by_rank_and_for_the_changes_to_the_base_that_they_missed(tmp_path):
    words = FEDAVG, "lora.aggregate=stack lora.ranks=[1,1,2] cohort.size=1 execution.engine=loop"
    history = (straight := run(*words, "rounds=8", model=llama, train=DATA)).history
    per_rank, dense, missed = 8 * (8 + 8 + 8 + 12), 8 * (8 * 8 + 8 * 12), [0, 0, 0]
    for record in history:
        (client,) = record["clients"]
        own = per_rank * [1, 1, 2][client]
        assert (record["bytes_up"], record["bytes_down"]) == (own, own + min(dense, missed[client]))
        missed = [own + (0 if n == client else each) for n, each in enumerate(missed)]
    run(*words, "rounds=4", out=tmp_path, model=llama, train=DATA)
    resumed = resume(tmp_path, ["rounds=8"], model=llama, train=DATA, progress=False)
    assert same_bits(resumed.model, straight.model) and untimed(resumed.history) == untimed(history)


@pytest.mark.parametrize(
    "words, message",
    [
        ("lora.ranks=[2,16]", "a rank of only 4"),
        ("lora.aggregate=exact algorithm.name=auxmom", "need algorithm.name: fedavg"),
        ("lora.aggregate=exact outer.optimizer=nesterov", "outer step's place"),
        ("lora.aggregate=exact privacy.clip=1 privacy.epsilon=1", "client-level privacy needs"),
        ("lora.frozen_a=true lora.ranks=2", "with one rank"),
        ("lora.aggregate=svd model.personal=*lora_B*", "trained and shared"),
    ],
)
def test_what_lora_cant_do_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        run(FEDAVG, words, model=llama, train=DATA)


def test_a_model_without_adapters_is_refused():
    with pytest.raises(InputError, match="has no LoRA adapters"):
        run("lora.frozen_a=true", train=clients([4, 4]))
