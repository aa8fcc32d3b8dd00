"""LIBSVM's sparse text."""

import codecs
import io
from typing import Any

import numpy as np

from auxfed_client.data.arrays import from_arrays, with_ids
from auxfed_client.data.examples import Data
from auxfed_client.data.files import Files, contents
from auxfed_client.data.limits import check_size, gigabytes
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import LibsvmOptions


def read_libsvm(found: Files, settings: DataSettings, budget: float, private: bool) -> Data:
    """Reads LIBSVM files. The clients are their `qid`s, if they have them, or else the files."""
    from scipy.sparse import vstack
    from sklearn.datasets import load_svmlight_files

    options = LibsvmOptions.of(settings.args)
    path, advice = settings.path, "Number the features from 1 without gaps, or keep fewer"
    files, cut = found.train + found.test, len(found.train)
    with reading(path):
        texts = [io.BytesIO(contents(file).removeprefix(codecs.BOM_UTF8)) for file in files]
        try:
            loaded = load_svmlight_files(texts, zero_based=True, query_id=True)
        except OverflowError:
            raise InputError(
                f"{' or '.join(map(str, files))}: a feature index exceeds {2**31 - 1:,}. {advice}"
            ) from None
    advice += ", or raise data.memory_gb"
    matrices, labels, ids = loaded[::3], loaded[1::3], loaded[2::3]
    first, features = _columns(matrices[cut:] if private else matrices, options)
    for file, matrix in zip(files, matrices, strict=True):
        indices = matrix.indices
        for index in indices[(indices < first) | (indices - first >= features)][:1]:
            raise InputError(
                f"data.args.{'zero_based' if index < first else 'features'}: {file} has the "
                f"feature index {index}, and the indices are {first} to {first + features - 1}. "
                + ("Under privacy no training example may extend them. " if private else "")
                + "Set the key to cover it"
            )
        matrix.indices -= first
        matrix.resize(matrix.shape[0], features)
    lengths = [*map(len, labels)]
    sides = [(path, slice(cut)), *((file, slice(cut, None)) for file in found.test[:1])]
    for origin, side in sides:
        size = 8 * sum(lengths[side]) * features
        what = f"{origin}: {sum(lengths[side]):,} examples with feature indices up to {features:,}"
        if side.start is None and size > budget:
            raise InputError(
                f"{what} would take {gigabytes(size)}, and the limit is {gigabytes(budget)} "
                f"(data.memory_gb). {advice}"
            )
        check_size(size, what, advice, settings.memory_gb)
    arrays = []
    for _, side in sides:
        arrays += [vstack(matrices[side]).toarray(), np.concatenate(labels[side])]
    data = from_arrays(path, *arrays)
    if any(map(len, ids[:cut])):
        data = with_ids(path, data, ids)
    elif found.names:
        data = data.owned_by(found.row_owners(lengths), found.names)
    return data.with_validation(found.validation_rows(lengths))


def _columns(matrices: list[Any], options: LibsvmOptions) -> tuple[int, int]:
    """Returns the first index and the number of features, as given or as in these matrices."""
    if not (matrices or options.features):
        raise InputError(
            "data.args.features: under privacy, no training example may decide how many features "
            "there are. Give their number, or a test set"
        )
    zero_based = options.zero_based
    if zero_based is None:
        zero_based = any(not m.nnz or m.indices.min() == 0 for m in matrices)
    first = 0 if zero_based else 1
    return first, options.features or max(
        int(m.indices.max(initial=0)) + 1 - first for m in matrices
    )
