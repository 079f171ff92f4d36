"""Lazy selections of rows and columns, against NumPy's and SciPy's indexing."""

import numpy as np
import pytest
import scipy.sparse

from beam_io.engine.lazy_arrays import InMemory
from beam_io.h5ad import row_selection
from beam_io.limits import LIMITS


@pytest.fixture(params=range(40))
def case(request, monkeypatch):
    """A matrix with empty rows, positions with repeats or none at all, and a way to cut."""
    monkeypatch.setattr(LIMITS, "band_elements", 12)
    monkeypatch.setattr(LIMITS, "gap_elements", 5)
    random = np.random.default_rng(request.param)
    matrix = random.poisson(0.7, (30, 6)) * random.integers(0, 2, (30, 1))
    rows = random.integers(0, 30, random.choice([0, 1, 8, 50]))
    columns = random.integers(0, 6, random.integers(0, 9)) if request.param % 2 else None

    def region(shape):
        return tuple(tuple(sorted(random.integers(0, n + 1, 2).tolist())) for n in shape)

    return (
        matrix,
        rows,
        columns,
        matrix[rows][:, slice(None) if columns is None else columns],
        region,
    )


def assert_cuts_read(values, expected, region):
    for _ in range(3):
        for found, own in zip(values.read(), expected, strict=True):
            np.testing.assert_array_equal(found, own)
        values = values.cut(part := region(values.shape))
        expected = [own[tuple(slice(*span) for span in part)] for own in expected]


def test_dense_rows(case):
    matrix, rows, columns, expected, region = case
    values = row_selection.take_rows(InMemory.of(matrix, -matrix), rows, columns, source_chunks=3)
    assert_cuts_read(values, [expected, -expected], region)


def test_sparse_entries(case):
    matrix, rows, columns, expected, region = case
    own = scipy.sparse.csr_matrix(matrix)
    counts = np.diff(own.indptr).astype(np.uint8)
    values, counts = row_selection.take_entries(
        InMemory.of(own.data, own.indices), counts, rows, columns, 6
    )
    found = scipy.sparse.csr_matrix((*values.read(), np.r_[0, counts.cumsum()]), expected.shape)
    np.testing.assert_array_equal(found.toarray(), expected)
    assert_cuts_read(values, values.read(), region)
