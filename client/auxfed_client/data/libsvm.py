"""LIBSVM's sparse text."""

import codecs
import io

from auxfed_client.data.arrays import from_arrays
from auxfed_client.data.examples import Data
from auxfed_client.data.files import contents
from auxfed_client.data.limits import check_size, gigabytes
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings


def read_libsvm(settings: DataSettings, budget: float, /) -> Data:
    """Reads a LIBSVM file. Its `qid`s, if it has them, are its clients."""
    from sklearn.datasets import load_svmlight_files

    path, advice = settings.path, "Number the features from 1 without gaps, or keep fewer"
    files = [file for file in (path, settings.test_path) if file]
    with reading(path):
        texts = [io.BytesIO(contents(file).removeprefix(codecs.BOM_UTF8)) for file in files]
        try:
            x, y, owners, *test = load_svmlight_files(texts, query_id=True)
        except OverflowError:
            raise InputError(
                f"{' or '.join(map(str, files))}: a feature index exceeds {2**31 - 1:,}. {advice}"
            ) from None
    advice += ", or raise data.memory_gb"
    for file, matrix in zip(files, [x, *test[:1]], strict=True):
        examples, features = matrix.shape
        size = 8 * examples * features
        what = f"{file}: {examples:,} examples with feature indices up to {features:,}"
        if matrix is x and size > budget:
            raise InputError(
                f"{what} would take {gigabytes(size)}, and the limit is {gigabytes(budget)} "
                f"(data.memory_gb). {advice}"
            )
        check_size(size, what, advice, settings.memory_gb)
    x_test, y_test = (test[0].toarray(), test[1]) if test else (None, None)
    return from_arrays(path, x.toarray(), y, x_test, y_test, owners if len(owners) else None)
