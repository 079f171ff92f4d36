"""Small AnnData objects, and comparing a store with what anndata makes of the sources."""

import warnings
from collections.abc import Mapping

import anndata
import numpy as np
import pandas as pd
import scipy.sparse

LAYOUTS = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix, "dense": np.asarray}


def sample(name="a", rows=5, genes="ABCD", layout="csr", dtype="f4", obs=None, var=None, **slots):
    random = np.random.default_rng(list(name.encode()))
    counts = random.poisson(0.8, (rows, len(genes))).astype(dtype)
    return anndata.AnnData(
        slots.pop("X", LAYOUTS[layout](counts)),
        pd.DataFrame(obs, index=pd.Index([f"{name}{i}" for i in range(rows)], dtype=object)),
        pd.DataFrame(var, index=pd.Index(list(genes), dtype=object)),
        **slots,
    )


def save(data, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        warnings.catch_warnings(action="ignore"),
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        data.write_h5ad(path, **options)
    return path


def save_all(samples, folder, **options):
    return [save(data, folder / f"s{i}.h5ad", **options) for i, data in enumerate(samples)]


def read(path):
    with warnings.catch_warnings(action="ignore"):
        return anndata.read_h5ad(path)


def stored(target):
    with warnings.catch_warnings(action="ignore"):
        return anndata.read_zarr(target)


def concatenated(paths, join="outer", **options):
    with warnings.catch_warnings(action="ignore"):
        return anndata.concat({path.stem: read(path) for path in paths}, join=join, **options)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def cells_of(column):
    """Python values, with None for a missing one however the column's type spells that."""
    return [None if pd.isna(value) else value for value in pd.Series(column).astype(object)]


def assert_same_frame(found, expected, types=True, where=""):
    assert list(found.index) == list(expected.index), where
    assert list(found.columns) == list(expected.columns), where
    assert not types or found.index.name == expected.index.name, where
    for name in expected:
        assert cells_of(found[name]) == cells_of(expected[name]), (where, name)
        if types and isinstance(expected[name].dtype, pd.CategoricalDtype):
            assert list(found[name].cat.categories) == list(expected[name].cat.categories), name
            assert found[name].cat.ordered == expected[name].cat.ordered, name
        elif types and not pd.api.types.is_string_dtype(expected[name].dtype):
            assert found[name].dtype == expected[name].dtype, (where, name)


def assert_same(found, expected, where=""):
    """Any element, in its values and its type."""
    if expected is None:
        assert found is None, where
    elif isinstance(expected, Mapping):
        assert set(found) == set(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, pd.DataFrame):
        assert_same_frame(found, expected, where=where)
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        assert_same_frame(pd.DataFrame({"x": found}), pd.DataFrame({"x": expected}), where=where)
    elif scipy.sparse.issparse(expected):
        assert (found.format, found.dtype) == ("csr", expected.dtype), where
        assert found.has_sorted_indices, where
        np.testing.assert_array_equal(found.toarray(), expected.toarray(), err_msg=where)
    elif (expected := np.asarray(expected)).dtype.names:
        for name in expected.dtype.names:
            assert_same(np.asarray(found)[name], expected[name], f"{where}.{name}")
    elif expected.dtype.kind in "OSUT":
        assert np.asarray(found).tolist() == expected.astype(str).tolist(), where
    else:
        np.testing.assert_array_equal(found, expected, err_msg=where, strict=True)


def assert_identical(found, expected):
    for slot in ("X", "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "uns"):
        assert_same(getattr(found, slot), getattr(expected, slot), slot)
    assert (found.raw is None) == (expected.raw is None)
    for slot in ("X", "var", "varm") if expected.raw is not None else ():
        assert_same(getattr(found.raw, slot), getattr(expected.raw, slot), f"raw/{slot}")


def assert_concatenation(found, expected):
    """What `anndata.concat` keeps. It turns some columns into objects, so only values count."""
    assert list(found.var_names) == list(expected.var_names)
    assert_same_frame(found.obs[list(expected.obs)], expected.obs, types=False)
    np.testing.assert_array_equal(dense(found.X), dense(expected.X))
    for slot in ("layers", "obsm", "obsp"):
        for key, value in getattr(expected, slot).items():
            if isinstance(value, pd.DataFrame):
                assert_same_frame(getattr(found, slot)[key], value, types=False)
            else:
                np.testing.assert_array_equal(dense(getattr(found, slot)[key]), dense(value))
