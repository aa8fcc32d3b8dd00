"""From the `data` settings to examples.

`data.source` names one of these:

- `digits` is scikit-learn's 8 × 8 handwritten digits, which need no download.
- `mnist`, `fashion_mnist` and `emnist` read a folder of idx files, gzipped or not. Without
  `data.path`, torchvision downloads them. EMNIST's `data.args.split` is balanced by default.
- `cifar10` and `cifar100` read the unpacked Python version, or else download it.
- `synthetic` generates its own clients, as in the FedProx paper.
- `csv` and `parquet` read a table or a folder of tables. The clients are the values of the column
  `data.client`, or else the files.
- `npz` reads the arrays `x` and `y`, and optionally `x_test`, `y_test`, `x_val` and `y_val`, from a
  file or a folder of files. `data.label` may name another array than `y`. The clients are in the
  array `client` or `data.client`, with `client_test` and `client_val`, or else are the files.
- `huggingface` reads a name on the hub, such as `ylecun/mnist`, or a folder. The clients are in
  `data.client`, or are a folder's tables.
- `image_folder` reads `class/image` or `client/class/image`, and takes `size` and `grey` in
  `data.args`.
- `leaf` reads a JSON file or a folder of them, whose users are the clients.
- `libsvm` reads a file or a folder of them. The clients are its `qid`s, or the files.
- `text` reads a file or a folder of text, for language models.
- `module:function` is called with `data.args`, and with `path` if `data.path` is set. It returns
  (train, test) in the forms that `simulate` takes, and test may be None.

CSV and LIBSVM files may end in `.gz`, `.bz2` or `.xz`. No data file can run code: CIFAR's pickles
are read by an unpickler that builds only arrays. Labels such as 1 to 10, ±1 or words are numbered
from 0 in sorted order, and `run.json` records the mapping.
"""

from collections.abc import Callable
from functools import partial

from auxfed_client.data import arrays, huggingface, libsvm, public, synthetic
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import Data
from auxfed_client.data.files import Files
from auxfed_client.data.gathering import Reading
from auxfed_client.data.limits import usable_memory
from auxfed_client.data.text import documents
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import TextOptions
from auxfed_common.usercode import Reference, check_arguments


def memory_budget(settings: DataSettings) -> float:
    """Returns how many bytes of inputs to keep in memory. Larger datasets are read as needed."""
    return settings.memory_gb * 1e9 if settings.memory_gb else usable_memory() / 8


def read(
    settings: DataSettings, seed: int, clients: int | None = None, reading: Reading | None = None
) -> Data:
    """Reads the source that the settings name.

    `clients` is how many a generator should make, and `reading` is for the user's datasets.
    """
    check_paths(settings)
    reading = reading or Reading(memory_budget(settings))
    match settings.source:
        case source if is_reference(source):
            return _read_own(settings, seed, reading)
        case "huggingface":
            return huggingface.read(settings, reading)
        case "csv" | "parquet":
            from auxfed_client.data import tables

            return tables.read(settings, reading)
        case "text":
            return documents.from_files(settings, TextOptions.of(settings.args))
        case "libsvm":
            return libsvm.read_libsvm(Files.of(settings), settings, reading.budget, reading.private)
        case "leaf":
            from auxfed_client.data.leaf import read_leaf

            return read_leaf(Files.of(settings, owned=False, suffix=".json"), settings, reading)
    return with_args(_reader(settings, seed, clients, reading.budget), settings)


def check_paths(settings: DataSettings) -> None:
    for key, path in {"data.path": settings.path, "data.test_path": settings.test_path}.items():
        if path and path.is_absolute() and not path.exists():
            raise InputError(f"{key}: {path} doesn't exist")


def with_args(reader: Callable[..., Data], settings: DataSettings) -> Data:
    """Calls a reader with `data.args`, and refuses those that it doesn't take."""
    check_arguments("data", reader, settings.args)
    return reader(**settings.args)


def _reader(
    settings: DataSettings, seed: int, clients: int | None, budget: float
) -> Callable[..., Data]:
    source, path = settings.source, settings.path
    match source:
        case "digits":
            return public.read_digits
        case "synthetic":
            return partial(synthetic.generate, seed, clients)
        case "mnist" | "fashion_mnist" | "emnist":
            return partial(public.read_mnist, source, path)
        case "cifar10" | "cifar100":
            return partial(public.read_cifar, source, path)
        case "npz":
            return partial(arrays.read_npz, Files.of(settings), settings)
    from auxfed_client.data.image_folders import list_images, read_images

    return partial(read_images, list_images(settings), budget)


def _read_own(settings: DataSettings, seed: int, reading: Reading) -> Data:
    seed_globals(derive(seed, Purpose.DATA))
    args = {**({"path": settings.path} if settings.path else {}), **settings.args}
    returned = Reference("data.source", settings.source, args)()
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise InputError(
            f"data.source: {settings.source} must return (train, test), where test may be None"
        )
    return from_datasets(returned[0], returned[1], settings, reading)
