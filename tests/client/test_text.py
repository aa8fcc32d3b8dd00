"""Text as clients' packed blocks, streams of examples, and micro-batches."""

import gzip
import tracemalloc
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from auxfed import InputError, resume
from auxfed.preparation.data import Objects, read
from auxfed_client.data.stream import stream_places
from auxfed_client.data.text import cache, tokenizers
from support import clients, experiment, flat, run, same_bits, seeded

LINES = "First line.\n\n\nCafé, after blank lines.\n" * 3


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def packed(path, *words):
    words = f"data.source=text data.path={path} data.args.length=4", *words
    return read(experiment(*words), Objects())


def text_of(examples, indices=None):
    indices = torch.arange(len(examples)) if indices is None else torch.as_tensor(indices)
    inputs, targets = examples.take(indices)
    assert inputs[:, 1:].equal(targets[:, :-1])
    return bytes(inputs.flatten().masked_fill(inputs.flatten() == 256, ord("|")).tolist())


def by_client(data):
    return {n: text_of(data.train, data.clients.indices(c)) for c, n in enumerate(data.names)}


def bigram():
    return seeded(lambda: nn.Sequential(nn.Embedding(257, 4), nn.Linear(4, 257)))


A, B, T = "aaaaaaaa", "bbbb", "tttt"


@pytest.mark.parametrize(
    "files, held_out",
    [
        ({"a.txt": A, "b.txt": B, ".DS_Store": b"\0"}, None),
        ({"a/1.txt": A, "b/test/deep/1.md": B}, None),
        ({"train/a.txt": A, "train/b.txt": B, "test/a.txt": T}, b"tttt"),
        ({"train/a/x/1": A, "train/b/1": B, "test/b/1": T}, b"tttt"),
        ({"a/train.txt": A, "a/test.txt": T, "b/train.txt": B}, b"tttt"),
        ({"a/train/1.txt": A, "a/test/1.txt": T, "b/train/1.txt": B}, b"tttt"),
    ],
)
def test_files_or_folders_are_the_clients(files, held_out, tmp_path):
    data = packed(write(tmp_path, files))
    assert by_client(data) == {"a": b"aaaaaaaa", "b": b"bbbb"}
    assert (data.test and text_of(data.test)) == held_out


def test_documents_are_joined_and_the_end_of_each_clients_text_is_held_out(tmp_path):
    write(tmp_path, {"a/1": "abc", "a/2": "", "a/3": "defghijklmno", "a/x.dat": b"\0", "b/1": A})
    data = packed(tmp_path, "data.test_fraction=0.25 data.args.exclude=*.dat")
    assert by_client(data) == {"a": b"abc|defghijk", "b": b"aaaa"}
    assert (text_of(data.test), data.test_owners.tolist()) == (b"lmnoaaaa", [0, 1])


def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path):
    files = {"clean": LINES, "windows": LINES.replace("\n", "\r\n").encode("utf-8-sig")}
    found = by_client(packed(write(tmp_path, files | {"zipped.gz": gzip.compress(LINES.encode())})))
    assert {*found.values()} == {LINES.encode()[: len(LINES.encode()) // 4 * 4]}


@pytest.mark.parametrize(
    "content, message",
    [
        (LINES.encode("utf-16"), "a.txt: it isn't text in utf-8"),
        (LINES.encode("latin-1"), "Set data.args.encoding"),
        ("abc", "no train text has the 5 tokens"),
    ],
)
def test_other_files_are_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        packed(write(tmp_path, {"a.txt": content}))


def test_tokens_are_cached_until_the_text_or_the_cache_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("AUXFED_TOKEN_CACHE", f"{tmp_path / 'cache'}")
    calls, encode = [], tokenizers.Bytes.encode
    monkeypatch.setattr(tokenizers.Bytes, "encode", lambda *a: calls.append(1) or encode(*a))
    file = write(tmp_path, {"a.txt": A}) / "a.txt"
    assert [text_of(packed(file).train) for _ in range(2)] == [A.encode()] * 2 and len(calls) == 1
    (stored,) = (tmp_path / "cache").iterdir()
    stored.write_bytes(b"x" + stored.read_bytes()[1:])
    assert text_of(packed(file).train) == A.encode()
    file.write_text("abababab")
    assert text_of(packed(file).train) == b"abababab" and len(calls) == 3


def test_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_AT_ONCE", 2**16)

    def peak(times):
        folder = write(tmp_path / f"{times}", dict.fromkeys("ab", LINES * times))
        tracemalloc.start()
        data = packed(folder, "data.args.length=128")
        data.train.take(torch.from_numpy(stream_places(len(data.train), 0, 0, 8)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)
    assert peak(100_000) < 1.1 * peak(10_000)


def test_hugging_faces_rows_are_packed_by_client_and_blank_ones_are_nothing(tmp_path):
    rows = {"text": [None, "abc", "", "defg", " ", "wxyz"], "who": [*"aaaabb"], "label": [0] * 6}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "rows")
    words = "data.source=huggingface data.args.tokenizer=bytes"
    assert by_client(
        packed(tmp_path / "rows", words, "data.client=who data.args.ignore=label")
    ) == {
        "a": b"abc|defg",
        "b": b"wxyz",
    }
    folder = write(tmp_path / "files", {"a.txt": LINES, "b.txt": B})
    assert by_client(packed(folder, words)) == by_client(packed(folder))


@given(st.integers(1, 20_000), st.integers(0, 99), st.integers(0, 3), st.integers(0, 10**6))
def test_each_pass_of_a_stream_has_each_example_once_however_it_is_cut(size, key, epoch, cut):
    whole, cut = stream_places(size, key, epoch * size, 2 * size), 1 + cut % (2 * size - 1)
    assert (np.sort(whole.reshape(2, size)) == np.arange(size)).all()
    first = stream_places(size, key, epoch * size, cut)
    assert [*first, *stream_places(size, key, epoch * size + cut, 2 * size - cut)] == [*whole]


def test_a_large_stream_is_shuffled_anew_in_each_pass():
    first, second = stream_places(50_000, 0, 0, 100_000).reshape(2, -1)
    correlations = np.corrcoef([first, second, np.arange(50_000), np.roll(first, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 0.02


class Counting(nn.Module):
    """Under `loss: model`, a step lowers a weight by η times its share of the batch."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(800))

    def forward(self, x):
        return self.seen[x].mean()


@pytest.mark.parametrize(
    "words", ["", "algorithm.name=data_parallel", "local.accumulate=2 local.batch_size=5"]
)
def test_an_epochs_budget_sees_each_example_once_across_a_resume(words, tmp_path):
    data = [TensorDataset(part, part) for part in torch.arange(800).split(200)]
    base = "algorithm.name=fedavg loss=model local.sampling=stream local.steps=4 local.lr=40"
    run(base, "local.batch_size=10 rounds=2", words, out=tmp_path, model=Counting, train=data)
    result = resume(tmp_path, ["rounds=5"], model=Counting, train=data, progress=False)
    assert Counter(result.model.seen.round(decimals=9).tolist()) == {-1: 800}


def test_text_trains_on_a_stream_counts_tokens_and_resumes_exactly(tmp_path):
    folder = write(tmp_path / "text", {"a": LINES, "b": LINES.upper()})
    words = f"data.source=text data.path={folder} data.args.length=4 data.test_fraction=0.1"
    words += " algorithm.name=fedavg local.batch_size=2 cohort.size=1"
    straight = run(words, "rounds=6", model=bigram)
    assert straight.experiment.local.sampling == "stream"
    assert [record["tokens"] for record in straight.history] == [3 * 2 * 4] * 6
    assert straight.history[-1]["test_perplexity"] == pytest.approx(
        np.exp(straight.history[-1]["test_loss"])
    )
    run(words, out=tmp_path / "run", model=bigram)
    resumed = resume(tmp_path / "run", ["rounds=6"], model=bigram, progress=False)
    assert same_bits(resumed.model, straight.model)


def test_a_block_as_long_as_the_vocabulary_isnt_taken_for_the_classes(tmp_path):
    file = write(tmp_path, {"a": LINES * 9}) / "a"
    words = f"data.source=text data.path={file} data.args.length=257 partition.clients=1 rounds=1"
    result = run(words, "algorithm.name=fedavg", model=bigram)
    tokens = torch.tensor([*(LINES * 9).encode()])[: 4 * 257 + 1]
    expected = nn.functional.cross_entropy(result.model(tokens[:-1]), tokens[1:])
    assert result.history[-1]["train_loss"] == pytest.approx(expected.item())


class Tagger(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Embedding(9, width), nn.Linear(width, 9))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x).mT, labels)


def sequences(count):
    rng = torch.Generator().manual_seed(count)
    return [
        (ids := torch.randint(9, (2 + n % 5,), generator=rng), ids.flip(0)) for n in range(count)
    ]


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("steps", ["local.steps=2", "local.epochs=1"])
def test_micro_batches_weigh_as_their_targets_do_in_the_whole_batch(engine, steps):
    words = f"loss=model rounds=2 {steps} algorithm.probe_batch_size=11 execution.chunk_size=3"
    objects = {"model": seeded(Tagger), "train": [*map(sequences, (13, 9, 3))]}
    whole = run(
        words, "local.batch_size=6 local.split_probe=false execution.engine=loop", **objects
    )
    split = run(
        words, f"local.batch_size=2 local.accumulate=3 execution.engine={engine}", **objects
    )
    torch.testing.assert_close(flat(split.model), flat(whole.model), rtol=0, atol=1e-12)
    assert split.history[-1]["local_loss"] == pytest.approx(whole.history[-1]["local_loss"])
    assert split.history[-1]["h_calls"] == whole.history[-1]["h_calls"]


def test_a_probe_puts_no_more_through_the_model_than_a_step(monkeypatch):
    from auxfed_client.engines.loop import LoopEngine

    widths, original = set(), LoopEngine.client_gradient

    def noted(self, weights, step, client, *rest, **named):
        widths.add(step.sizes[client])
        return original(self, weights, step, client, *rest, **named)

    monkeypatch.setattr(LoopEngine, "client_gradient", noted)
    words = "loss=model rounds=1 local.batch_size=2 execution.engine=loop"
    result = run(words, model=Tagger(4096), train=[sequences(40), sequences(20)])
    assert widths == {2} and result.history[0]["f_examples"] == 60
    assert run(words, model=Tagger(), train=[sequences(4)]).experiment.local.split_probe is False


class Lazy(Dataset):
    reads = Counter()

    def __len__(self):
        return 40_000

    def __getitem__(self, index):
        Lazy.reads[index] += 1
        return (ids := torch.arange(index, index + 5) % 257), (ids + 1) % 257


def test_a_large_dataset_of_tokens_is_read_as_needed():
    words = "algorithm.name=fedavg rounds=1 local.batch_size=2 evaluation.train_examples=8"
    lazy = run(words, "partition.clients=2", model=bigram, train=Lazy())
    assert len(Lazy.reads) < 500 and lazy.history[0]["tokens"] == 2 * 3 * 2 * 5
    tokens = (torch.arange(40_000)[:, None] + torch.arange(5)) % 257
    whole = run(
        words, "partition.clients=2", model=bigram, train=TensorDataset(tokens, (tokens + 1) % 257)
    )
    torch.testing.assert_close(flat(lazy.model), flat(whole.model), rtol=0, atol=1e-12)


@pytest.mark.parametrize("words", ["local.accumulate=2", "local.split_probe=true"])
def test_a_small_clients_masks_dont_depend_on_who_shares_its_chunk(words):
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.Linear(6, 3)))
    words += " local.batch_size=4 rounds=1 execution.engine=batched execution.chunk_size="
    alone, together = (run(f"{words}{n}", model=model, train=clients([20, 4])) for n in (1, 2))
    torch.testing.assert_close(flat(alone.model), flat(together.model), rtol=0, atol=1e-12)


def test_notices_and_excluded_folders_are_no_clients_text(tmp_path, caplog):
    write(tmp_path, {"README.md": T, "LICENSE": T, "a/1": A, "a/old/1": T, "b/README": B})
    found = by_client(packed(tmp_path, "data.args.exclude=[old,odl]"))
    assert found == {"a": A.encode(), "b": B.encode()} and "'odl'" in caplog.text


def test_a_model_that_sees_ahead_or_knows_too_few_tokens_is_refused(tmp_path):
    words = (
        f"data.source=text data.path={write(tmp_path, {'a': LINES, 'b': LINES})} data.args.length=4"
    )
    unmasked = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
    with pytest.raises(InputError, match="can see what it is to predict"):
        run(words, model=nn.Sequential(nn.Embedding(257, 4), unmasked, nn.Linear(4, 257)))
    with pytest.raises(InputError, match="has 257 tokens, and the model knows 100"):
        run(words, model=nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 100)))
