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
