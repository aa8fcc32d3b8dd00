"""Hugging Face's folders, in and out."""

import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from auxfed import InputError
from auxfed_client.data.text.tokenizers import Bytes, from_pretrained
from auxfed_client.model.language import llama
from support import ROOT, clients, records, run, same_bits

TEXT = "It was the best of times, it was the worst of times. Déjà vu!\n"
SMALL = "model.args.hidden=8 model.args.layers=1 model.args.heads=2"
LORA = "model.args.lora.r=2 model.args.lora.target_modules=[q_proj,up_proj] model.save=trainable"
TIED = "model.args.tie_word_embeddings=true model.args.lora.target_modules=[lm_head]"
QUICK = "rounds=2 local.steps=2 local.batch_size=2 data.args.length=8 dtype=float32"
QUICK += " local.optimizer=adam execution.engine=loop evaluation.train_examples=2"


@pytest.fixture
def text(tmp_path):
    for name in ("train/a.txt", "train/b.txt", "test/a.txt"):
        (tmp_path / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "text" / name).write_text(TEXT, encoding="utf-8")
    return f"data.source=text data.path={tmp_path}/text {QUICK} algorithm.name=fedavg local.lr=0.05"


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(1)
    llama((8,), 257, hidden=8, layers=1, heads=2).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def perplexity(folder):
    """On the test text, with Hugging Face's code alone."""
    is_adapter = (folder / "adapter_config.json").exists()
    model = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(
        folder
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    assert tokenizer.decode(ids) == TEXT
    blocks = torch.tensor([*ids, tokenizer.eos_token_id]).unfold(0, 9, 8)
    return math.exp(model(input_ids=blocks, labels=blocks).loss.item())


@pytest.mark.parametrize(
    "words, option, is_adapter",
    [
        (SMALL, [], False),
        (f"BASE {LORA} lora.frozen_a=true", [], True),
        (f"BASE {LORA}", ["--merge"], False),
        (f"BASE {LORA} lora.aggregate=exact", [], False),
        (f"{SMALL} {LORA}", [], False),
        (f"{SMALL} {LORA} {TIED}", [], False),
        (f"BASE {LORA} model.args.dtype=bfloat16", [], True),
    ],
    ids=["new", "adapter", "merged", "changed base", "random base", "tied", "narrow base"],
)
def test_an_exported_folder_has_the_runs_perplexity(
    words, option, is_adapter, text, base, cli, tmp_path
):
    run(text, words.replace("BASE", f"model.weights={base}"), out=tmp_path / "run")
    status, said = cli("export", "run", "--format", "hf", "--out", "hf", *option)
    assert status == 0, said
    assert (tmp_path / "hf/adapter_config.json").exists() == is_adapter
    recorded = records(tmp_path / "run")[-1]["test_perplexity"]
    assert perplexity(tmp_path / "hf") == pytest.approx(
        recorded, rel=1e-3 if "bfloat" in words else 1e-5
    )
    assert recorded != pytest.approx(records(tmp_path / "run")[0]["test_perplexity"], rel=1e-4)


def test_a_run_starts_from_a_models_folder_or_an_adapters(text, base, cli, tmp_path):
    still = "local.lr=1e-30 rounds=1"
    saved = AutoModelForCausalLM.from_pretrained(base)
    assert same_bits(run(text, SMALL, still, f"model.name=llama model.weights={base}").model, saved)
    pretrained = f"model.name=causal_lm model.args.pretrained={base} {LORA}"
    tuned = run(text, pretrained, out=tmp_path / "run").model
    assert cli("export", "run", "adapter", "--format=hf")[0] == 0
    again = f"model.weights={tmp_path}/adapter seed=1"
    torch.testing.assert_close(
        run(text, pretrained, still, again).model.state_dict(),
        tuned.state_dict(),
        rtol=0,
        atol=1e-9,
    )
    assert run(text, still, again).model.state_dict().keys() == tuned.state_dict().keys()
    with pytest.raises(InputError, match="has lora_alpha = 8, and the model has 4"):
        run(text, pretrained, again, "model.args.lora.lora_alpha=4")
    with pytest.raises(InputError, match="has num_attention_heads = 2, and the model has 1"):
        run(text, SMALL, f"model.name=llama model.weights={base} model.args.heads=1")


def test_privacy_that_was_spent_goes_with_the_folder(text, cli, tmp_path):
    private = "privacy.clip=1 privacy.noise_multiplier=1 rounds=1"
    run(text, SMALL, private, out=tmp_path / "run")
    assert cli("export", "run", "hf", "--format=hf")[0] == 0
    assert "model.weights has spent ε" in " ".join(
        run(text, private, f"model.weights={tmp_path}/hf").warnings
    )


def test_the_tokenizer_must_be_the_models_and_stay_the_runs(text, base, cli, tmp_path):
    llama((8,), 300, hidden=8, layers=1, heads=2).save_pretrained("other")
    with pytest.raises(InputError, match="the model knows 300"):
        run(text, "model.weights=other")
    (tokenizer := Bytes().pretrained()).save_pretrained("tokenizer")
    result = run(text, SMALL, "data.args.tokenizer=tokenizer rounds=1", out=tmp_path / "run")
    assert result.experiment.data.args["tokenizer"] == f"{tmp_path / 'tokenizer'}"
    tokenizer.add_tokens(["best"])
    tokenizer.save_pretrained("tokenizer")
    status, said = cli("export", "run", "hf", "--format=hf")
    assert status == 2 and "has changed since the run" in said


def test_rows_of_bytes_are_exported_with_their_tokenizer(base, cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"text": "row {n}"}}\n' for n in range(20)))
    rows = "data.source=huggingface data.path=rows.jsonl data.pack=false data.args.tokenizer=bytes"
    model = f"model.name=causal_lm model.args.pretrained={base} loss=model"
    run(rows, model, "partition.clients=2 rounds=1 local.steps=1", out=tmp_path / "run")
    status, said = cli("export", "run", "hf", "--format=hf")
    assert status == 0, said
    assert from_pretrained("hf")("row")["input_ids"] == [*b"row"]


def test_another_kind_of_model_is_refused_and_leaves_nothing(cli, tmp_path):
    run("rounds=1", out=tmp_path / "run", train=clients([4, 4]))
    status, said = cli("export", "run", "--format", "hf", "--out", "hf")
    assert status == 2 and "Hugging Face" in said
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["diloco-llama", "data-parallel", "streaming-diloco", "muloco", "des-loc", "sparseloco"]
)
def test_each_config_learns(name, text, cli, tmp_path):
    words = f"data.path={tmp_path}/text data.args.include=[] data.args.length=8 rounds=2 {SMALL}"
    words += " local.batch_size=2 evaluation.every=1 execution.backend=inline monitor.report=false"
    assert cli("run", ROOT / f"configs/{name}.yaml", *words.split(), "--out", "run")[0] == 0
    first, second = records(tmp_path / "run")
    assert second["test_perplexity"] < first["test_perplexity"]
