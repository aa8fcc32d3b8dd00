"""Examples that are tuples, mappings, sequences of unequal length, or anything at all."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import plain
from auxfed import InputError, resume
from auxfed_client.model.info import ModelInfo
from support import clients, flat, run, same_bits, seeded

SETTINGS = "rounds=2 algorithm.a=1 local.steps=3 local.batch_size=4 execution.chunk_size=3"


def check(make, data, batch_loss, reference_collate, engine="batched", *words, **objects):
    model = partial(seeded, make)
    for asked, chosen in {"auto": engine, "loop": "loop"}.items():
        settings = SETTINGS, *words, f"execution.engine={asked}"
        result = run(*settings, model=model, train=data, test=data[0], **objects)
        assert result.experiment.execution.engine == chosen
        plain.assert_matches(result, model, data, batch_loss, reference_collate)
    return result


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table = nn.Linear(5, 3), nn.Embedding(4, 3)

    def forward(self, values, site):
        return self.net(values) + self.table(site)


def examples(make_one):
    return [[make_one(x, n % 4, y) for n, (x, y) in enumerate(own)] for own in clients([11, 6, 3])]


def test_a_tuple_is_several_inputs():
    def batch_loss(model, batch):
        return functional.cross_entropy(model(*batch[0]), batch[1])

    data = examples(lambda x, site, y: ((x, site), y))
    check(TwoInputs, data, batch_loss, plain.default_collate)


@pytest.mark.parametrize("key", ["label", "labels", "outcome"])
def test_one_mapping_holds_named_inputs_and_the_target(key):
    def batch_loss(model, batch):
        return functional.cross_entropy(model(batch["values"], batch["site"]), batch[key])

    data = examples(lambda x, site, y: {"site": site, key: int(y), "values": x.numpy()})
    words = ["data.label=outcome"] if key == "outcome" else []
    result = check(TwoInputs, data, batch_loss, plain.default_collate, "batched", *words)
    expected = batch_loss(result.model, plain.default_collate(data[0])).item()
    assert result.history[-1]["test_loss"] == pytest.approx(expected, rel=1e-12)


def test_a_target_may_be_a_mapping_too():
    def loss(output, target):
        kind = functional.cross_entropy(output, target["kind"], reduction="none")
        return kind + (output[:, 0] - target["size"]).square()

    data = examples(lambda x, site, y: (x, {"kind": y, "size": x[0]}))
    check(lambda: nn.Linear(5, 3), data, plain.usual(loss), plain.default_collate, loss=loss)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (lambda x, site, y: {"values": x, "kind": y}, "no key named label or labels"),
        (lambda x, site, y: {"values": x, "name": "a", "label": y}, "'name' is a str.*collate"),
        (lambda x, site, y: (x, site, y), r"must be \(input, target\).*is \(Tensor, int, Tensor\)"),
        (lambda x, site, y: (x.expand(2, 5)[:, : site + 1], y), "Only their first axes may differ"),
    ],
)
def test_examples_that_cant_be_read_are_named(example, message):
    with pytest.raises(InputError, match=message):
        run(model=lambda: nn.Linear(5, 3), train=examples(example))


def sentences(sizes, longest=9):
    rng = torch.Generator().manual_seed(0)
    lengths = [torch.randint(1, longest + 1, (size,), generator=rng) for size in sizes]
    return [[torch.randint(1, 7, (n,), generator=rng) for n in own] for own in lengths]


def padded(batch):
    inputs, targets = zip(*batch, strict=True)
    return pad_sequence(inputs, True), pad_sequence(targets, True, -100)


class Tagger(nn.Module):
    """It reads backwards too, so any more padding than the batch's own would change its result."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(20, 11)
        self.rnn = nn.GRU(4, 10, bidirectional=True, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.table(ids))[0])


def test_sequences_are_padded_to_their_own_batchs_longest():
    def batch_loss(model, batch):
        pairs = zip(model(batch[0]), batch[1], strict=True)
        return torch.stack([functional.cross_entropy(*pair) for pair in pairs]).mean()

    data = [[(ids, ids.flip(0)) for ids in own] for own in sentences([11, 6, 3], longest=4)]
    check(Tagger, data, batch_loss, padded)


def test_a_loss_that_would_count_padding_is_refused():
    data = [[(ids, ids.double()) for ids in own] for own in sentences([11])]
    with pytest.raises(InputError, match="would count their padding"):
        run("loss=mse", model=lambda: nn.Embedding(7, 1), train=data)


def test_a_length_may_equal_the_number_of_classes():
    data = [[(ids, ids % 3) for ids in own] for own in sentences([11, 6], longest=4)]
    result = run(SETTINGS, model=lambda: nn.Embedding(7, 3), train=data, test=data[0])
    each = [functional.cross_entropy(result.model(ids), tags) for ids, tags in data[0]]
    assert result.history[-1]["test_loss"] == pytest.approx(torch.stack(each).mean().item())


def test_a_mask_that_would_be_padded_as_labels_is_refused():
    data = [[(ids, (ids.double(), torch.ones_like(ids))) for ids in sentences([11])[0]]]
    with pytest.raises(InputError, match="Give a mask the type bool"):
        run(model=lambda: nn.Embedding(7, 1), train=data, loss=lambda output, target: output.sum())


@pytest.mark.parametrize("collate", [None, padded])
def test_a_label_out_of_range_in_a_sequence_is_named(collate):
    data = [(ids, ids) for ids in sentences([40])[0]]
    with pytest.raises(InputError, match="have the label 6"):
        run("data.test_fraction=0.2", model=lambda: nn.Embedding(7, 6), train=data, collate=collate)


def test_the_users_own_padding_is_scored_as_their_loss_takes_it(monkeypatch):
    def collate(batch):
        return tuple(pad_sequence(side, True) for side in zip(*batch, strict=True))

    def loss(output, target):
        return functional.cross_entropy(output.mT, target, ignore_index=0, reduction="none").sum(1)

    def copying():
        """It is right about every token, and wrong about the padding."""
        return nn.Embedding.from_pretrained(torch.eye(7)[[1, 1, 2, 3, 4, 5, 6]], freeze=False)

    monkeypatch.setattr(ModelInfo, "examples_at_once", lambda _: 5)
    data = [(ids, ids) for ids in sorted(sentences([23])[0], key=len)]
    result = run(
        "local.lr=1e-9", model=copying, train=[data], test=data, loss=loss, collate=collate
    )
    ids, _ = collate(data)
    assert result.history[-1]["test_loss"] == pytest.approx(
        loss(result.model(ids), ids).mean().item()
    )
    assert result.history[-1]["test_accuracy"] == 1


def test_rows_that_are_skipped_dont_count_in_the_mean():
    def in_a_row(batch):
        return tuple(map(torch.cat, zip(*batch, strict=True)))

    data = [[(ids, ids.masked_fill(ids > 4, -100)) for ids in own] for own in sentences([11, 6])]
    loss = plain.usual(functional.cross_entropy)
    result = check(lambda: nn.Embedding(7, 5), data, loss, in_a_row, collate=in_a_row)
    whole = loss(result.model, in_a_row(data[0])).item()
    assert result.history[-1]["test_loss"] == pytest.approx(whole)


def test_a_list_of_token_lists_is_examples_and_one_of_matrices_is_ambiguous():
    def collate(texts):
        return padded([(ids := torch.tensor(text), ids) for text in texts])

    objects = {"model": lambda: nn.Embedding(7, 7), "collate": collate}
    texts = [ids.tolist() for ids in sentences([20])[0]]
    assert run("partition.clients=3", train=texts, **objects).history[0]["clients"] == [0, 1, 2]
    with pytest.raises(InputError, match="could be an example or a client"):
        run(train=list(torch.ones(5, 3, 2)), **objects)


def test_a_tuple_target_is_one_tensor_for_a_loss_that_takes_it_so():
    def as_parts(output, target):
        time, event = target
        return (output[:, 0] - time).square() * event

    def as_columns(output, target):
        return as_parts(output, (target[:, 0], target[:, 1]))

    data = examples(lambda x, site, y: (x, (float(x[0]), site % 2)))
    objects = {"model": partial(seeded, lambda: nn.Linear(5, 1)), "train": data}
    result = run(SETTINGS, loss=as_parts, **objects)
    plain.assert_matches(result, objects["model"], data, plain.usual(as_parts))
    assert same_bits(run(SETTINGS, loss=as_columns, **objects).model, result.model)


def test_each_clients_accuracy_under_a_collate_function_that_reorders():
    def backwards(batch):
        return plain.default_collate(batch[::-1])

    data = clients([30, 20, 40])
    objects = {"model": lambda: nn.Linear(5, 3), "train": data[:2], "test": data[2]}
    usual, reordered = (
        run("rounds=1", loss=nn.CrossEntropyLoss(), collate=collate, **objects).clients()
        for collate in (None, backwards)
    )
    assert [*reordered["test_accuracy"]] == pytest.approx([*usual["test_accuracy"]])


def test_a_collate_function_may_sort_and_pack():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rnn, self.head = nn.Embedding(7, 4), nn.LSTM(4, 4), nn.Linear(4, 2)

        def forward(self, ids, lengths):
            return self.head(self.rnn(pack_padded_sequence(self.table(ids), lengths))[1][0][-1])

    def collate(texts):
        texts = sorted(texts, key=len, reverse=True)
        ids = pad_sequence([torch.tensor([int(digit) for digit in text]) for text in texts])
        labels = torch.tensor(["3" in text for text in texts]).long()
        return (ids, torch.tensor([*map(len, texts)])), labels

    def batch_loss(model, batch):
        return functional.cross_entropy(model(*batch[0]), batch[1])

    data = [["".join(map(str, ids.tolist())) for ids in own] for own in sentences([11, 6, 3])]
    result = check(Reader, data, batch_loss, collate, "loop", collate=collate)
    inputs, labels = collate(data[0])
    right = (result.model(*inputs).argmax(1) == labels).double().mean().item()
    assert result.history[-1]["test_accuracy"] == pytest.approx(right)


@dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor


def join_graphs(graphs):
    nodes, edges, owner = [], [], []
    for number, (own, _) in enumerate(graphs):
        ring = torch.arange(len(own)) + sum(map(len, nodes))
        nodes.append(own)
        edges.append(torch.stack([ring, ring.roll(1)]))
        owner.append(torch.full((len(own),), number))
    joined = Graphs(torch.cat(nodes), torch.cat(edges, 1), torch.cat(owner))
    return joined, torch.stack([label for _, label in graphs])


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, graphs):
        source, target = graphs.edges
        nodes = graphs.nodes.index_add(0, target, self.message(graphs.nodes[source])).tanh()
        pooled = nodes.new_zeros(int(graphs.owner[-1]) + 1, 5).index_add(0, graphs.owner, nodes)
        return self.head(pooled)


def test_a_collate_function_may_return_objects(tmp_path):
    data = [[(x[: 2 + int(y)], y) for x, y in own] for own in clients([11, 6, 3], (4, 5))]
    loss = plain.usual(functional.cross_entropy)
    check(MessagePassing, data, loss, join_graphs, "loop", collate=join_graphs)

    objects = {"model": MessagePassing, "train": data, "collate": join_graphs}
    run("rounds=1", out=tmp_path, **objects)
    resumed = resume(tmp_path, {"rounds": 2}, progress=False, **objects)
    assert same_bits(resumed.model, run("rounds=2", **objects).model)
    data[1][0][0][0, 0] += 1
    with pytest.raises(InputError, match="data has changed"):
        resume(tmp_path, {"rounds": 3}, progress=False, **objects)


def test_a_collate_function_draws_from_its_clients_seed():
    def mixup(batch):
        x, y = plain.default_collate(batch)
        y, share = functional.one_hot(y, 3).double(), torch.rand(())
        return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)

    loss = plain.usual(functional.cross_entropy)
    check(lambda: nn.Linear(5, 3), clients([11, 6, 3]), loss, mixup, collate=mixup)


def test_a_built_in_source_goes_through_the_files_collate_function(tmp_path):
    (tmp_path / "batching.py").write_text(
        "from torch.utils.data import default_collate\n"
        "def backwards(batch): return default_collate(batch[::-1])\n"
    )
    words = f"code={tmp_path} rounds=1 local.steps=2 model.name=linear data.test_fraction=0.2"
    usual, collated = run(words), run(words, "data.collate=batching:backwards")
    torch.testing.assert_close(flat(collated.model), flat(usual.model), rtol=0, atol=1e-12)
    assert collated.history[-1]["test_accuracy"] == usual.history[-1]["test_accuracy"]
