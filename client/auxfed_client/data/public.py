"""The well-known image datasets."""

import gzip
import io
import os
import pickle
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.examples import Data
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import Moments

_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "emnist": "EMNIST"}

MOMENTS: dict[str, Moments] = {
    "digits": {"mean": 4.884, "std": 6.017},
    "mnist": {"mean": 0.1307, "std": 0.3081},
    "fashion_mnist": {"mean": 0.2860, "std": 0.3530},
    "emnist": {"mean": 0.1751, "std": 0.3332},
    "cifar10": {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    "cifar100": {"mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
    "synthetic": {"mean": 0.0, "std": 1.0},
}
"""The constants that standardise each built-in source under privacy."""


def read_digits() -> Data:
    """Reads scikit-learn's 1,797 digits, as 1 × 8 × 8 images with values from 0 to 16."""
    # Importing scikit-learn would take as long as the default run's rounds.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",")
    return from_arrays("digits", rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1].astype(np.int64))


def read_mnist(name: str, path: Path | None, split: str = "balanced") -> Data:
    """Reads a member of the MNIST family, from a folder of idx files. `split` is EMNIST's."""
    if path is None:
        args = {"split": split} if name == "emnist" else {}
        path = Path(_download(_TORCHVISION_NAMES[name], **args).raw_folder)
    prefix = f"emnist-{split}-" if name == "emnist" else ""
    arrays = []
    for part in ("train", "test" if name == "emnist" else "t10k"):
        images = _read_idx(path, f"{prefix}{part}-images", dimensions=3)
        arrays.append(images.swapaxes(1, 2) if name == "emnist" else images)  # stored sideways
        arrays.append(_read_idx(path, f"{prefix}{part}-labels", dimensions=1))
    return from_arrays(path, *arrays)


def _read_idx(folder: Path, stem: str, dimensions: int) -> Array:
    found = sorted(f for f in folder.glob(f"{stem}[-.]idx{dimensions}-ubyte*") if f.is_file())
    if not found:
        raise InputError(f"data.path: {folder} has no {stem}-idx{dimensions}-ubyte, gzipped or not")
    with reading(found[0]):
        content = found[0].read_bytes()
        content = gzip.decompress(content) if found[0].suffix == ".gz" else content
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it is not an idx file of bytes")
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def read_cifar(name: str, path: Path | None) -> Data:
    """Reads CIFAR-10 or CIFAR-100, from the authors' Python version, unpacked in `path`."""
    if name == "cifar10":
        folder, labels = "cifar-10-batches-py", b"labels"
        splits = [[f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]]
    else:
        folder, labels, splits = "cifar-100-python", b"fine_labels", [["train"], ["test"]]
    root = path or Path(_download(name.upper()).root)
    root = root / folder if (root / folder).is_dir() else root
    arrays = []
    for files in splits:
        with reading(root):
            batches = [_ArraysOnly((root / file).read_bytes()).load() for file in files]
            arrays.append(np.concatenate([b[b"data"] for b in batches]).reshape(-1, 3, 32, 32))
            arrays.append(np.concatenate([b[labels] for b in batches]))
    return from_arrays(root, *arrays)


class _ArraysOnly(pickle.Unpickler):
    """An unpickler for CIFAR's files, which are pickles, that doesn't let them run code."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
        }
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, as CIFAR's files don't")
        return allowed[name]


def _download(name: str, **args: Any) -> Any:
    from torchvision import datasets

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "auxfed")
    try:
        return getattr(datasets, name)(cache, download=True, **args)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"data.source: {name} couldn't be downloaded ({str(error).splitlines()[0]}). "
            "Set data.path to a folder that holds its files"
        ) from error
