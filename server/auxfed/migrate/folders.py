"""What format 1's releases found in a folder. Only train/ and one test folder meant anything."""

from pathlib import Path
from typing import TYPE_CHECKING

from auxfed_client.data.files import Files, stem, visible

if TYPE_CHECKING:
    from auxfed_client.data.image_folders import Listed


def _split_folders(path: Path, test_path: Path | None, *tests: str) -> tuple[Path, Path | None]:
    if not (path / "train").is_dir():
        return path, test_path
    beside = (path / name for name in tests if (path / name).is_dir())
    return path / "train", test_path or next(beside, None)


def _listed(path: Path | None) -> list[Path]:
    return [] if path is None else visible(path) if path.is_dir() else [path]


def files(path: Path, test_path: Path | None) -> Files:
    """Makes each file a client, and gives it the test file of the same name."""
    path, test_path = _split_folders(path, test_path, "test", "validation", "valid", "val")
    train, test = _listed(path), _listed(test_path)
    if not path.is_dir():
        return Files(train, test)
    alike = len({*map(stem, train)}) < len(train)
    called = {file: file.name if alike else stem(file) for file in train + test}
    train.sort(key=called.__getitem__)
    numbers = {called[file]: number for number, file in enumerate(train)}
    return Files(train, test, [*numbers], [numbers.get(called[f], -1) for f in train + test])


def leaf_files(path: Path, test_path: Path | None) -> Files:
    train, test = (
        sorted(root.glob("[!.]*.json")) if root and root.is_dir() else _listed(root)
        for root in _split_folders(path, test_path, "test")
    )
    return Files(train, test)


def images(path: Path, test_path: Path | None) -> dict[str, "Listed"]:
    """Lists class/image or client/class/image. No test image was a client's."""
    from auxfed_client.data.image_folders import Listed
    from auxfed_client.data.images import is_image_name

    listed = {}
    roots = zip(("train", "test"), _split_folders(path, test_path, "test", "val"), strict=True)
    for split, root in {root: (split, root) for split, root in reversed([*roots]) if root}.values():
        found = (f for depth in ("*/*", "*/*/*") for f in root.glob(depth) if is_image_name(f.name))
        paths = sorted(file.relative_to(root).parts for file in found)
        paths = [p for p in paths if not any(name.startswith((".", "__MACOSX")) for name in p)]
        clients = [p[0] if len(p) == 3 and split == "train" else "" for p in paths]
        listed[split] = Listed(root, [*map("/".join, paths)], [p[-2] for p in paths], clients)
    return listed
