"""Hugging Face's models and PEFT's adapters, as they come. The models are tiny and random."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

import plain
from auxfed import InputError
from support import clients, run, seeded, weights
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
    words += " loss=model dtype=float32 local.lr=1 model.save=trainable"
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
