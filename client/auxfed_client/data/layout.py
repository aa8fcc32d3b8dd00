"""What the names in a folder say: which entries are held out, and which client owns each.

The names on the way to some data, such as `north/test` or `north_test`, make one entry, and say who
owns it and whether it is held out. The words for a split are `train`, `test`, `holdout`, `val`,
`dev`, `eval` and their longer forms, in any case. A word that is joined to a name, as in
`northtest`, counts only beside `north` or `northtrain`. The endings `.t`, `.tes`, `.tr` and `.tra`
count too. Hidden files are skipped.

- `north.csv` and `south.csv` are two clients.
- Beside them, `north_test.csv`, `test/north.csv` or `north.test` is north's own test set. So is
  `north/test.csv` beside `north/train.csv`.
- Beside them, `test.csv` or `global_test.csv` is a test set that belongs to no client.
- `train.csv` and `test.csv`, or `mnist_train.csv` and `mnist_test.csv`, are one table for
  `partition` to divide, and its test set.
- Images in `class/image` or `client/class/image` are read in the same way, with `train/` and
  `test/` at any level.

Validation files are the validation set or, if there are no test files, the test set.
`data.test_path` takes the place of the folder's test files. Test examples of an unknown client
count in the test set and in no client's own, with a warning if `data.client` names them.

Where the names can be read in two ways, the run is refused until `data.layout` says which:

- `clients` makes each file or folder a client, and takes only folders named just `train/`, `test/`
  and so on for splits. It is needed for a client called `test_lab` or `val`, a client's folder with
  several files, `test` or `north_test` in the column `data.client`, and a class called `masks`
  beside `images`.
- `splits` makes a word for a split always count, and gives held-out data that matches no client to
  nobody. It is needed for `east_test.csv` without `east.csv`, test files under other names than
  their clients', `north_te.csv` beside `north_tr.csv`, and test images of other classes than
  training's.
- `classes` says that images are in `class/anything/image`, such as `ill/patient7/scan.png`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from auxfed_common.errors import InputError

Entry = tuple[str, ...]

_WORDS = {
    "train": "train(ing)?|trn",
    "test": "test(s|ing)?|tst|h[oe]ld[-_ ]?out",
    "validation": "val(id(ate|ation)?)?|eval(uation)?|dev",
}
_CAMEL = "(?<=[a-z])(?=[A-Z])"
_PATTERNS = {
    split: re.compile(
        rf"((?<![^\W\d_])|{_CAMEL})(?i:({words})([-_ ]?(set|data|split))?)((?![^\W\d_])|{_CAMEL})"
    )
    for split, words in _WORDS.items()
}
_JOINED = {"train": "train(?:ing)?", "test": "test(?:ing)?", "validation": "val(?:id(?:ation)?)?"}
_SHORT = {"train": "tra?", "test": "tes?|ts", "validation": "va"}
_AFFIXES = [
    (split, re.compile(form.format(word), re.IGNORECASE))
    for forms, words in (
        (("(.+)(?:{})", "(?:{})(.+)"), _JOINED),
        (("(?:(.+)[-_. ])?(?:{})", "(?:{})[-_. ](.+)"), _SHORT),
    )
    for split, word in words.items()
    for form in forms
]
"""Words for a split that count only if another name has the same rest, unlike that in `contest`."""
_ALSO_NAMES = ("val", "dev")
"""Words for a split that a person or a place may be called too."""
_NOBODY = ("", "all", "data", "global", "pooled", "central", "centralized", "server", "shared")
"""What a test set that belongs to no client is called."""


@dataclass(frozen=True)
class Place:
    """An entry's split and its client. Data that is no client's has the client ""."""

    split: str
    client: str


def split_of(name: str) -> str | None:
    """Returns the split that a word in the name stands for, as `north_test` has "test"."""
    found = [split for split, pattern in _PATTERNS.items() if pattern.search(name)]
    return found[0] if len(found) == 1 else None


def only_split(name: str) -> str | None:
    """Returns the split that the whole name stands for, as `Training` does for "train"."""
    return next((split for split, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def is_held_out(name: str) -> bool:
    return split_of(name) in ("test", "validation")


def without_split(name: str, split: str | None) -> str:
    """Returns a name less the word for this split."""
    if split is None or not (word := _PATTERNS[split].search(name)):
        return name
    before, after = name[: word.start()].rstrip(" -_.=("), name[word.end() :].rstrip(")")
    return before + after if before else after.lstrip(" -_.=")


def paired(names: Iterable[str]) -> dict[str, Place]:
    """Returns the names that only their pairs show to be splits, as `northtest` beside `north`."""
    readings = {name: _readings(name) for name in names}
    places = [place for each in readings.values() for place in each]
    trained = {loosely(p.client) for p in places if p.split == "train"}
    trained |= {loosely(name) for name in readings if name}
    held_out = {loosely(p.client) for p in places if p.split != "train"}
    return {
        name: place
        for name, each in readings.items()
        for place in each
        if loosely(place.client) in (held_out if place.split == "train" else trained)
    }


def _readings(name: str) -> list[Place]:
    if split := split_of(name):
        return [Place(split, without_split(name, split))]
    found = ((split, pattern.fullmatch(name)) for split, pattern in _AFFIXES)
    places = (Place(split, match[1] or "") for split, match in found if match)
    return [place for place in places if not only_split(place.client)]


def _spelt_out(
    origin: object, entries: Sequence[Entry], tests: Sequence[Entry] | None, layout: str | None
) -> list[Entry]:
    """Returns the entries and the tests, with `northtest` or `north_te` as `north_test`."""
    listed = [*entries, *(tests or ())]
    pairs = paired({name for entry in listed for name in entry})
    pairs = {name: place for name, place in pairs.items() if not split_of(name)}
    for name, place in sorted(pairs.items()):
        is_short = not re.search(_JOINED[place.split], name, re.IGNORECASE)
        if is_short and place.split != "train" and layout is None:
            raise InputError(
                f"{origin}: {name!r} may be held out, or a client of that name. If it is held out, "
                "set data.layout: splits. To train on it, set data.layout: clients"
            )
    spelt = {name: f"{p.client}_{p.split}".lstrip("_") for name, p in pairs.items()}
    return [tuple(spelt.get(name, name) for name in entry) for entry in listed]


def arrange(
    origin: object,
    entries: Sequence[Entry],
    tests: Sequence[Entry] | None,
    layout: str | None,
    owned: bool = True,
) -> list[Place | None]:
    """Returns the place of each of the entries, and then of the `tests` from `data.test_path`.

    Those take over from the entries' own test set, whose place is then None. `layout` is
    `data.layout`, and `owned` says whether the names are all there is to tell the clients by.
    """
    literal = layout in ("clients", "classes")
    if not literal:
        spelt = _spelt_out(origin, entries, tests, layout)
        entries, tests = spelt[: len(entries)], tests and spelt[len(entries) :]
    says = only_split if literal else split_of
    # Under `clients`, a word counts only as a folder's name, and so never as an entry's last.
    named = [[*filter(None, map(says, entry[:-1] if literal else entry))] for entry in entries]
    splits = [(words or ["train"])[0] for words in named]
    if "train" not in splits:
        raise InputError(
            f"{origin}: by their names, all its files are held out. If they are for training, set "
            "data.layout: clients"
        )
    for entry in (e for e in tests or () if "train" in map(only_split, e[:-1])):
        raise InputError(
            f"data.test_path: it holds {_shown(entry)!r}, which is for training by its name. Name "
            "the folder that has only the test set"
        )
    strip = not literal and (tests is not None or any(split != "train" for split in splits))
    listed = [*zip(entries, splits, strict=True), *((entry, "test") for entry in tests or ())]
    places = [Place(split, _client(entry, split, strip)) for entry, split in listed]
    clients = {place.client for place in places if place.split == "train"}
    loose = {loosely(client): client for client in sorted(clients)}
    loose = loose if len(loose) == len(clients) else {}
    places = [
        p if p.client in clients else replace(p, client=loose.get(loosely(p.client), p.client))
        for p in places
    ]
    if layout is None:
        _check_splits(origin, entries, named, places, clients)
    if layout is None and owned:
        _check_owners(origin, [entry for entry, _ in listed], places, clients)
    if "" in clients and len(clients) > 1 and owned:
        raise InputError(
            f"{origin}: it has training data of {max(clients)!r}, and some that is no client's. "
            "Move one of them out or, if each file is a client, set data.layout: clients"
        )
    # A lone name around the words, as in mnist_train and mnist_test, is the dataset's own.
    if len(clients) == 1 and any(p.client not in (*e, "") for p, e in zip(places, entries)):  # noqa: B905
        clients = {""}
    return [
        None
        if tests is not None and number < len(entries) and place.split == "test"
        else Place(place.split, place.client if place.client in clients else "")
        for number, place in enumerate(places)
    ]


def _client(entry: Entry, split: str, strip: bool) -> str:
    """Returns the entry's first name that says more than its split."""
    if strip:
        return next(filter(None, (without_split(name, split) for name in entry)), "")
    return next((name for name in entry[:-1] if only_split(name) != split), entry[-1])


def loosely(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _shown(entry: Entry) -> str:
    return "/".join(filter(None, entry))


def _check_splits(
    origin: object,
    entries: Sequence[Entry],
    named: list[list[str]],
    places: list[Place],
    clients: set[str],
) -> None:
    """Refuses a name such as `test_lab`, which may be a client's, unless the others settle it."""
    both = zip(named, places, strict=False)
    all_marked = all(words for words, place in both if place.split == "train")
    for entry, words, place in zip(entries, named, places, strict=False):
        if place.split == "train":
            unclear = len(set(words)) > 1
        elif place.client:
            known = place.client in clients or place.client.lower() in _NOBODY
            unclear = not (known or all_marked or any(map(only_split, entry)))
        else:
            unclear = not all_marked and _shown(entry).lower() in _ALSO_NAMES
        if unclear:
            held = "move it out of train/" if place.split == "train" else "set data.layout: splits"
            raise InputError(
                f"{origin}: {_shown(entry)!r} may be held out, or a client of that name. If it is "
                f"held out, {held}. To train on it, set data.layout: clients"
            )


def _check_owners(
    origin: object, entries: Sequence[Entry], places: list[Place], clients: set[str]
) -> None:
    """Refuses a client that may be several, and held-out data that may be a client's, renamed."""
    distinct = dict(zip(zip(entries, places, strict=True), places, strict=True))
    for place, count in Counter(distinct.values()).items():
        if count > 1 and place.split == "train" and place.client:
            raise InputError(
                f"{origin}: {place.client!r} has {count:,} parts, and may be one client or "
                "several. If it is one, set data.layout: clients"
            )
    for entry, place in distinct:
        if len(clients) < 2 or place.client in clients or place.client.lower() in _NOBODY:
            continue
        if lacking := clients - {other.client for other in places if other.split == place.split}:
            raise InputError(
                f"{origin}: the held-out {_shown(entry)!r} matches no client's name, and client "
                f"{min(lacking)!r} has no {place.split} set. Give each the name of its client or, "
                "if it is no client's, set data.layout: splits"
            )
