"""No cell is stored twice, no column holds two genes, and a filter judges every file alike."""

import warnings

import numpy as np
import pandas as pd
import pytest

from beam_io import InvalidArgument, OpenH5AD, SchemaConflict
from tests.support import serial, slow
from tests.support.cells import LAYOUTS, dense, sample, save, save_all, stored

GENES = [f"{'MT-' * (i < 5)}g{i}" for i in range(60)]
IDS = [f"ENSG{i:011}" for i in range(60)]
MT = {"qc_vars": {"mt": "^MT-"}}


def donor(name, genes=GENES, rows=40, **more):
    return sample(name, rows, genes, **more)


def in_layout(data, layout):
    data = data.copy()
    data.X = LAYOUTS[layout](dense(data.X))
    return data


def with_new_cells(data):
    other = donor("b")
    other.obs_names = [*other.obs_names[3:], *data.obs_names[5:8]]
    other.X = LAYOUTS["csr"](np.vstack([dense(other.X)[3:], dense(data.X)[5:8]]))
    return other


REISSUES = {
    "annotated": lambda data: type(data)(data.X, data.obs.assign(kind="T"), data.var),
    "fewer cells, reversed": lambda data: data[:20:-1].copy(),
    "a few among new cells": with_new_cells,
    "fewer genes": lambda data: data[:, 50:10:-1].copy(),
    "dense": lambda data: in_layout(data[10:], "dense"),
    "by column": lambda data: in_layout(data[10:], "csc"),
}


@pytest.mark.parametrize("materialize", ["staged", slow("memory")])
@pytest.mark.parametrize("reissue", REISSUES)
def test_a_reissue_of_some_cells_is_refused(tmp_path, target, reissue, materialize):
    files = save_all([donor("a"), donor("c"), REISSUES[reissue](donor("a"))], tmp_path)
    with pytest.raises(SchemaConflict, match=r"both \S+s0.h5ad and \S+s2.h5ad|hold the same cells"):
        serial.h5ad(files, target, index_unique="-", materialize=materialize)
    assert not target.parent.exists()


@pytest.mark.parametrize(
    ("layout", "options"),
    [("csr", {"index_unique": "-", "shuffle": 0, "min_cells": 42}), ("dense", {})],
)
def test_a_reissue_is_not_appended(tmp_path, target, layout, options):
    first = donor("a", layout=layout)
    files = save_all([donor("c", layout=layout), first, with_new_cells(first)], tmp_path)
    serial.h5ad(files[:2], target, **options)
    with pytest.raises(SchemaConflict, match=r"both \S+s2.h5ad and the store"):
        serial.h5ad(files, target, if_exists="append")


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize("genes", ["ABCD", GENES])
def test_other_cells_with_the_same_names_are_kept(tmp_path, target, layout, genes):
    samples = [donor(name, genes, 200, layout=layout) for name in "abcd"]
    for data in samples:
        data.obs_names = list(map(str, range(200)))
    files = save_all(samples, tmp_path)
    serial.h5ad(files[:3], target, index_unique="-")
    serial.h5ad(files, target, if_exists="append")
    assert stored(target).obs_names.nunique() == 800


@pytest.mark.parametrize("symbols", [GENES, GENES[:40] + IDS[40:]])
def test_symbols_are_not_joined_with_ids(target, symbols):
    elements = [("a", donor("a", symbols)), ("b", donor("b", IDS))]
    with pytest.raises(SchemaConflict, match=r"between a \(like MT-g0\) and b \(like ENSG0"):
        serial.atlas(elements, target)
    serial.atlas(elements[:1], target)
    with pytest.raises(SchemaConflict, match="Few genes in var are shared between the store"):
        serial.atlas(elements, target, if_exists="append", new_genes="drop")


@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_one_symbol_with_two_ids_is_refused(target, kind):
    def with_ids(name, ids):
        return name, donor(name, var={"stable": kind(ids)})

    serial.atlas([with_ids("a", IDS), with_ids("b", [f"{own}.7" for own in IDS])], target)
    other = with_ids("c", [*IDS[:59], "ENSG00000000099"])
    with pytest.raises(SchemaConflict, match=r"g59 is ENSG0+59 in the store but ENSG0+99 in c"):
        serial.atlas([other], target, if_exists="append")
    with pytest.raises(SchemaConflict, match=r"g59 is ENSG0+59 in a but ENSG0+99 in c"):
        serial.atlas([with_ids("a", IDS), other], target, if_exists="replace")


SPELLINGS = {
    "by R": (GENES, [gene.replace("-", ".") for gene in GENES]),
    "in capitals": (GENES, [*map(str.upper, GENES[:12]), *GENES[12:]]),
    "another version": ([f"{own}.1" for own in IDS], [f"{IDS[n]}.{n % 2}" for n in range(60)]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_spellings_of_a_gene_are_refused(target, spelling):
    first, second = SPELLINGS[spelling]
    elements = [("a", donor("a", first)), ("b", donor("b", second))]
    for options in ({}, {"join": "inner"}, {"genes": first[:30]}):
        with pytest.raises(SchemaConflict, match=r"two spellings: \S+ in \w+ and \S+ in \w+,"):
            serial.atlas(elements, target, **options)
    serial.atlas(elements[:1], target)
    for new_genes in ("add", "drop"):
        with pytest.raises(SchemaConflict, match=r"two spellings: .* in the store"):
            serial.atlas(elements, target, if_exists="append", new_genes=new_genes)


@pytest.mark.parametrize(
    "lists",
    [
        [[*GENES, "Dl"], [*GENES, "dl"]],
        [[*GENES, "A-1"], [*GENES, "A.1"], [*GENES, "A-1", "A.1"]],
        [GENES[:25], GENES[24:50], GENES],
    ],
    ids=["fly genes", "side by side in a file", "two panels and all genes"],
)
def test_different_genes_are_joined(target, lists):
    serial.atlas([(n, donor(str(n), genes)) for n, genes in enumerate(lists)], target)
    assert list(stored(target).var_names) == sorted(set().union(*lists))


@pytest.mark.parametrize("join", ["outer", "inner"])
def test_a_filter_on_genes_that_a_file_lacks_is_refused(target, join):
    elements = [("a", donor("a")), ("b", donor("b", GENES[5:]))]
    with pytest.raises(SchemaConflict, match="matches no gene of b"):
        serial.atlas(elements, target, join=join, keep_cells="pct_counts_mt < 10", **MT)


@pytest.mark.parametrize("options", [{"qc": True}, MT])
def test_an_inner_join_changes_no_cells_metrics(target, options):
    samples = [donor("a"), donor("b", GENES[4:])]
    serial.atlas(list(enumerate(samples)), target, join="inner", **options)
    obs, totals = stored(target).obs, [dense(data.X).sum(axis=1) for data in samples]
    np.testing.assert_array_equal(obs["total_counts"], np.concatenate(totals))
    if "qc_vars" in options:
        np.testing.assert_array_equal(
            obs["total_counts_mt"][:40], dense(samples[0].X)[:, :5].sum(1)
        )


@pytest.mark.parametrize("join", ["outer", "inner"])
@pytest.mark.parametrize("keep", ["age > 1", "not (age <= 1)", "age != 1", "age.isna() | age > 1"])
def test_a_column_that_the_filter_uses_must_be_in_every_file(target, keep, join):
    elements = [("a", sample("a", obs={"age": range(5)})), ("b", sample("b"))]
    with pytest.raises(SchemaConflict, match="uses 'age', which is no column of obs in b"):
        serial.atlas(elements, target, keep_cells=keep, join=join)


def test_the_plan_says_what_else_counts_as_genes_and_where_nan_comes_in(target):
    kinds = {"feature_types": pd.Categorical(["Gene Expression"] * 3 + ["Antibody Capture"])}
    elements = [("a", sample("a", layout="dense", var=kinds)), ("b", sample("b", 5, "AB", "dense"))]
    notes = "\n".join(serial.atlas(elements, target, qc=True).notes)
    assert "Warning: The metrics count Antibody Capture as genes, in a." in notes
    assert "Warning: X is dense, so it is NaN where a file lacks a gene" in notes
    notes = "\n".join(serial.atlas(elements, target, join="inner", if_exists="replace").notes)
    assert "Warning" not in notes


def table_for(obs):
    return pd.DataFrame({"barcode": obs.index, "score": obs["n"] * 10})[::-1].reset_index(drop=True)


@pytest.fixture
def handle(tmp_path):
    file = save(sample(obs={"n": range(5)}), tmp_path / "a.h5ad")
    ((_, value),) = serial.Pipeline().create([str(file)]) | OpenH5AD()
    return value


@pytest.mark.parametrize(
    "merged",
    [
        lambda obs, table: table.merge(obs, left_on="barcode", right_index=True),
        lambda obs, table: table.merge(obs.reset_index(names="barcode")).set_index(obs.index),
        lambda obs, table: table.set_index(obs.index),
        lambda obs, table: obs.merge(table.assign(n=table["score"] // 10)),
        lambda obs, table: obs[::-1].rename(index=str.upper),
        lambda obs, table: table.replace("a0", "new").set_index("barcode"),
    ],
)
def test_a_table_that_is_merged_in_another_order_is_refused(handle, target, merged):
    with pytest.raises(InvalidArgument, match=r"(?s)obs of \S+ (was reordered|has row num).*join"):
        handle.obs = merged(handle.obs, table_for(handle.obs))
        serial.atlas([(0, handle)], target)


def test_a_handles_names_can_be_assigned(handle, target):
    handle.obs_names, handle.var_names = "x" + handle.obs_names, list("abcd")
    serial.atlas([(0, serial.shuffled(handle))], target)
    assert (
        stored(target).to_df().equals(sample().to_df().add_prefix("x", 0).rename(columns=str.lower))
    )


def test_a_table_that_is_joined_is_aligned_by_name(handle, target):
    handle.obs = handle.obs.join(table_for(handle.obs).set_index("barcode"))
    handle = serial.shuffled(handle)
    handle.obs = handle.obs.reset_index(names="barcode")
    handle.obs = handle.obs.set_index(handle.obs["barcode"].str.upper().rename(None))
    serial.atlas([(0, handle)], target)
    assert stored(target).obs["score"].to_dict() == {f"A{n}": 10 * n for n in range(5)}
    with warnings.catch_warnings(action="ignore"):
        handle.obs.sort_values("n", ascending=False, inplace=True, ignore_index=True)
    with pytest.raises(InvalidArgument, match="was reordered"):
        serial.atlas([(0, handle)], target, if_exists="replace")
