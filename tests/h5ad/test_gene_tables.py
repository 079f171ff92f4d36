"""Long tables of genes, which are recognised by their bytes, and rows whose genes are reordered."""

import subprocess
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from beam_io import OpenH5AD
from beam_io.h5ad.read.columns import loaded_gene_column
from beam_io.h5ad.read.describing import describe
from beam_io.h5ad.read.known_lists import read_packed
from beam_io.h5ad.rows import sorted_rows
from beam_io.hdf5.text_digests import text_digest
from tests.support import ROOT, cells, serial

NAMES = [f"gène{n}" + "x" * (n % 19) if n % 500 else "" for n in range(3000)]


def written(path, names, before=0, **options):
    """Opens a dataset of strings, whose heaps begin with some other strings."""
    with h5py.File(path, "w") as file:
        file["other"] = np.array([f"cell{n}" for n in range(before)], h5py.string_dtype())
        file.create_dataset("names", data=np.array(names, h5py.string_dtype()), **options)
    return h5py.File(path)["names"]


def test_equal_strings_have_one_digest_wherever_they_lie(tmp_path):
    layouts = [{}, {"before": 77}, {"before": 2500, "compression": "gzip"}, {"chunks": (700,)}]
    found = {text_digest(written(tmp_path / str(n), NAMES, **own)) for n, own in enumerate(layouts)}
    assert len(found) == 1 and None not in found


def test_lists_that_differ_at_all_are_each_read(tmp_path):
    lists = [
        NAMES,
        [*NAMES[:-1], NAMES[-1][:-1] + "y"],
        [*NAMES[:7], NAMES[8], NAMES[7], *NAMES[9:]],
        [*NAMES[:7], NAMES[7] + NAMES[8][0], NAMES[8][1:], *NAMES[9:]],
        [*NAMES, ""],
    ]
    for n, names in enumerate(lists):
        assert read_packed(written(tmp_path / str(n), names)).array().tolist() == names


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}, {"compression": "gzip"}])
def test_a_list_that_was_changed_in_place_is_read_as_it_is_now(tmp_path, options):
    with (dataset := written(tmp_path / "a", NAMES, **options)).file:
        assert read_packed(dataset).array().tolist() == NAMES
    with h5py.File(tmp_path / "a", "r+") as file:
        file["names"][1234] = "renamed"
    with h5py.File(tmp_path / "a") as file:
        assert read_packed(file["names"]).array().tolist() == file["names"].asstr()[:].tolist()


@pytest.mark.parametrize("damage", [(b"GCOL", b"XCOL"), (b"\x09" + bytes(7) + b"g", b"\x08")])
def test_a_damaged_heap_does_not_pass_for_a_known_list(tmp_path, damage):
    written(path := tmp_path / "a", NAMES).file.close()
    old, new = damage
    path.write_bytes((data := path.read_bytes()).replace(old, new + old[len(new) :], 1))
    assert path.read_bytes() != data
    with h5py.File(path) as file:
        assert text_digest(file["names"]) is None


@pytest.fixture
def table(tmp_path):
    size = len(NAMES)
    gaps = np.arange(size) % 7 == 0
    columns = {
        "text": NAMES,
        "symbol": pd.Categorical(pd.Series([f"S{n // 2}" for n in range(size)]).mask(gaps)),
        "rank": pd.Categorical(np.arange(size) % 3, [2, 1, 0], ordered=True),
        "note": pd.Series(NAMES, dtype="string").mask(gaps).array,
        "length": pd.Series(range(size), dtype="Int32").mask(gaps).array,
        "whole": pd.array(range(size), "Int64"),
        "score": np.where(gaps, np.nan, 1.5),
        "nothing": np.full(size, np.nan),
        "flag": gaps,
    }
    var = pd.DataFrame(columns, pd.Index([f"G{n}" for n in range(size)], name="gene"))
    data = anndata.AnnData(scipy.sparse.csr_matrix(np.eye(2, size, dtype="f4")), var=var)
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(tmp_path / "a.h5ad", convert_strings_to_categoricals=False)
    return str(tmp_path / "a.h5ad")


def test_a_stored_table_is_described_as_anndata_loads_it(table):
    ((key, handle),) = serial.Pipeline().create([table]) | OpenH5AD()
    *_, loaded = describe(key, anndata.read_h5ad(table), lambda _: False)
    for _ in range(2):
        *_, stored = describe(key, handle, lambda _: False)
        assert stored.genes == loaded.genes and len(stored.var.columns) == 9


def test_handles_give_their_own_copy_of_each_files_table(table, tmp_path):
    changed = anndata.read_h5ad(table)
    changed.var["symbol"] = changed.var["symbol"].array[::-1]
    changed.var["note"] = changed.var["note"].mask(changed.var_names == "G500")
    with anndata.settings.override(allow_write_nullable_strings=True):
        changed.write_h5ad(other := tmp_path / "b.h5ad", convert_strings_to_categoricals=False)
    for file in (table, str(other), table):
        ((_, handle),) = serial.Pipeline().create([file]) | OpenH5AD()
        loaded = handle.to_memory()
        pd.testing.assert_frame_equal(loaded.var, anndata.read_h5ad(file).var)
        loaded.var.iloc[1, :2] = "S5"


@pytest.mark.parametrize("dtype", [object, "string"])
def test_a_loaded_list_that_differs_at_all_is_packed_anew(dtype):
    names, expected = pd.Series(NAMES, dtype=dtype), list(NAMES)
    for at, name in [(0, NAMES[0]), (0, NAMES[0]), (1234, "renamed"), (-1, ""), (-1, None)]:
        names.iloc[at] = expected[at] = name
        found = loaded_gene_column(f"at{at}", names)
        assert found.column.name == f"at{at}"
        assert found.values.array().tolist() == [own or "" for own in expected]
        assert found.missing.array().tolist() == [own is None for own in expected]


@pytest.mark.slow
def test_a_plain_copy_does_not_import_anndata(table, target):
    program = (
        "import sys; from tests.support import serial; "
        "serial.h5ad(sys.argv[1:2], sys.argv[2]); assert 'anndata' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, table, str(target)], check=True, cwd=ROOT)
    assert list(cells.stored(target).var["text"]) == NAMES


@pytest.mark.parametrize("width", [70_000, 2**16, 2**33])
@pytest.mark.parametrize("lengths", [[3, 0, 5], [0, 900, 1, 0, *[700] * 100, 0], [40, 2**16, 0]])
def test_rows_are_sorted_as_by_scipy(width, lengths):
    random = np.random.default_rng(0)
    indices = np.concatenate([width - 1 - random.choice(2**16, n, replace=False) for n in lengths])
    parts = random.random(len(indices)), indices, np.cumsum([0, *lengths])
    band = scipy.sparse.csr_matrix(parts, (len(lengths), width))
    found, expected = sorted_rows(band), band.sorted_indices()
    np.testing.assert_array_equal(found[0], expected.data)
    np.testing.assert_array_equal(found[1], expected.indices)
