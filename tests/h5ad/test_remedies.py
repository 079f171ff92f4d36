"""Following what a refusal advises gives a store."""

import warnings
from dataclasses import dataclass, field

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

from beam_io import BeamIOError, OpenH5AD, UnreadableFile
from tests.h5ad.test_identity import GENES, IDS, MT, donor, with_new_cells
from tests.h5ad.test_reading import V2, cell_ranger
from tests.h5ad.test_scales import counts_of, logged, made, normalised
from tests.support import serial, slow
from tests.support.cells import (
    assert_identical,
    cells_of,
    dense,
    read,
    sample,
    save,
    save_all,
    stored,
)

APPEND, REBUILD = {"if_exists": "append"}, {"if_exists": "replace"}


def convert(files, target, step=lambda handle: handle, **options):
    opener = OpenH5AD(**serial.take(options, ("x", "drop", "var_index", "samples")))
    opened = serial.Pipeline().create(list(map(str, files))) | opener
    return serial.atlas([(key, step(handle)) for key, handle in opened], target, **options)


@dataclass
class Case:
    """If the options append, the store has the first sample."""

    samples: object
    advice: str
    remedies: list
    options: dict = field(default_factory=dict)


def changing(change):
    def step(handle):
        change(handle)
        return handle

    return {"step": step}


def loading(change):
    return {"step": lambda handle: changing(change)["step"](handle.to_memory())}


def two(first, second):
    return lambda: [sample("a", **first), sample("b", **second)]


def named(first, second, ids=IDS):
    return lambda: [
        donor("a", first, var={"id": IDS, "symbol": GENES}),
        donor("b", second, var={"id": ids, "symbol": GENES}),
    ]


def accept(word):
    return {"accept": [word]}


def new_cells(handle):
    return (
        handle[~handle.obs_names.isin(["a5", "a6", "a7"])] if "b9" in handle.obs_names else handle
    )


def named_index(as_column):
    first = sample("a")
    first.obs = first.obs.assign(**{"id": first.obs_names} if as_column else {}).rename_axis("id")
    return [first, sample("b", obs={"id": list("vwxyz")})]


FILTER = MT | {"keep_cells": "pct_counts_mt < 10"}
DOTTED = [gene.replace("-", ".") for gene in GENES]
AGES, PCA = {"obs": {"age": range(5)}}, {"obsm": {"p": np.ones((5, 2))}}
UNIQUE = changing(lambda handle: handle.var_names_make_unique())
RESPELL = changing(lambda h: setattr(h, "var_names", h.var_names.str.replace("-", ".")))
CASES = {
    "totals": Case(
        lambda: [made("a", normalised), made("b", lambda counts: 100 * normalised(counts))],
        "normalise the files to one total",
        [
            loading(lambda data: setattr(data, "X", normalised(dense(data.X)))),
            accept("mixed-scales"),
        ],
    ),
    "scales": Case(
        lambda: [made("a", raw=True), logged("b", raw=True)],
        "--x raw",
        [{"x": "raw"}, accept("mixed-scales")],
    ),
    "scales in an append": Case(
        lambda: [made("a"), logged("b", raw=True)],
        "append the others",
        [{"x": "raw", **accept("other-function")}],
        APPEND,
    ),
    "scales of a layer": Case(
        lambda: [made("a", layers={"l": counts_of("a")}), made("b", layers={"l": logged("b").X})],
        "--drop layers/l",
        [{"drop": "layers/l"}],
    ),
    "metrics of logs": Case(
        lambda: [logged("a", layers={"counts": counts_of("a")})],
        "--x layers/NAME",
        [{"x": "layers/counts"}, {"qc": False}, accept("not-counts")],
        {"qc": True},
    ),
    "copies": Case(lambda: [donor("a"), donor("a")], "List only one", [accept("same-cells")]),
    "reissue": Case(
        lambda: [donor("a"), with_new_cells(donor("a"))],
        "select the other cells",
        [{"step": new_cells}, accept("same-cells")],
    ),
    "symbols and IDs": Case(
        named(GENES, IDS), "var_index", [{"var_index": "id"}, accept("gene-names")]
    ),
    "nothing in common": Case(
        named(GENES, IDS),
        'use join="outer"',
        [{"var_index": "id"}, {"join": "outer", **accept("gene-names")}],
        {"join": "inner"},
    ),
    "two IDs": Case(
        named(GENES, GENES, [*IDS[1:], "ENSG99"]),
        "--var-index id",
        [{"var_index": "id"}, accept("gene-names")],
    ),
    "unknown genes": Case(named(GENES, GENES), "var_index", [{"var_index": "id"}], {"genes": IDS}),
    "repeated genes": Case(
        named([*GENES[:59], "g9"], GENES), "make_unique", [UNIQUE, {"var_index": "id"}]
    ),
    "two spellings": Case(
        named(GENES, DOTTED),
        'handle.var_names = handle.var_names.str.replace("-", ".")',
        [RESPELL, {"var_index": "id"}, accept("gene-names")],
    ),
    "two spellings in raw": Case(
        lambda: [donor("a", raw=donor("a")), donor("b", raw=donor("b", DOTTED))],
        "--drop raw",
        [{"drop": "raw"}],
    ),
    "spelling": Case(
        named(DOTTED, DOTTED),
        '"(?i)^MT[-._]"',
        [{"qc_vars": {"mt": "(?i)^MT[-._]"}}, accept("missing-genes")],
        FILTER,
    ),
    "pattern on IDs": Case(
        named(IDS, IDS),
        f'"^({"|".join(IDS[:5])})$"',
        [{"var_index": "symbol"}, {"qc_vars": {"mt": f"^({'|'.join(IDS[:5])})$"}}],
        FILTER,
    ),
    "filter's column": Case(
        two(AGES, {}),
        "Give every file that column",
        [changing(lambda handle: handle.obs.__setitem__("age", 2)), accept("missing-column")],
        {"keep_cells": "age.isna() or age > 1"},
    ),
    "filter's metric": Case(
        named(GENES, GENES), "qc_vars", [MT], {"keep_cells": FILTER["keep_cells"]}
    ),
    "filter's dotted name": Case(
        two({"obs": {"a.b": range(5)}}, {"obs": {"a.b": range(5)}}),
        "`a.b`",
        [{"keep_cells": "`a.b` > 1"}],
        {"keep_cells": "a.b > 1"},
    ),
    "filter's text": Case(
        two(*[{"obs": {"k": list("12312")}}] * 2),
        "Put 3 in quotes",
        [{"keep_cells": "k != '3'"}],
        {"keep_cells": "k != 3"},
    ),
    "no gene left": Case(two({}, {}), "lower number", [{"min_cells": 1}], {"min_cells": 11}),
    "no X": Case(
        two({"X": None, "layers": {"l": np.eye(5, 4)}}, {"layers": {"l": np.eye(5, 4)}}),
        "leave X out with drop",
        [{"drop": "X"}, {"x": "layers/l"}],
    ),
    "metrics of no X": Case(
        lambda: [sample(X=None, layers={"l": np.eye(5, 4)})],
        "Drop qc",
        [{"qc": False}, {"x": "layers/l"}],
        {"qc": True},
    ),
    "no such matrix": Case(
        lambda: [made("a", raw=True)], "Choose another x", [{"x": "raw"}], {"x": "layers/counts"}
    ),
    "no IDs in raw": Case(
        lambda: [sample(var={"id": list("abcd")}, raw=sample(genes="ABCDE"))],
        "or drop raw",
        [{"drop": "raw"}],
        {"var_index": "id"},
    ),
    "a change that a handle cannot carry": Case(
        two({}, {}),
        "Call to_memory()",
        [loading(lambda data: setattr(data, "uns", {"k": 1}))],
        changing(lambda handle: setattr(handle, "uns", {"k": 1})),
    ),
    "sorted obs": Case(
        two({}, {}),
        "index the handle itself",
        [{"step": lambda handle: handle[::-1]}],
        changing(lambda handle: setattr(handle, "obs", handle.obs[::-1])),
    ),
    "text and numbers": Case(
        two(AGES, {"obs": {"age": list("abcde")}}),
        "Convert, rename or drop",
        [{"drop": "obs/age"}, changing(lambda h: h.obs.__setitem__("age", h.obs["age"].map(str)))],
    ),
    "shapes": Case(
        two(PCA, {"obsm": {"p": np.ones((5, 2, 2))}}),
        "Reshape or drop",
        [loading(lambda data: data.obsm.update(p=data.obsm["p"].reshape(5, -1)))],
    ),
    "frame and array": Case(
        two(PCA, {"obsm": {"p": sample("b", **AGES).obs}}),
        "Convert it",
        [loading(lambda data: data.obsm.update(p=np.asarray(data.obsm["p"])))],
    ),
    "inexact": Case(
        two({"obs": {"n": [2**53 + 1] * 5}}, {"obs": {"n": [0.5] * 5}}),
        "Give it one type",
        [changing(lambda h: h.obs.__setitem__("n", h.obs["n"].map(str))) | REBUILD],
    ),
    "new genes": Case(
        two({}, {"genes": "ABZ"}), "new_genes", [{"new_genes": n} for n in ("add", "drop")], APPEND
    ),
    "new genes, dense": Case(
        two({"layout": "dense"}, {"genes": "ABZ"}),
        'new_genes="drop"',
        [{"new_genes": "drop"}, REBUILD],
        APPEND | {"new_genes": "add"},
    ),
    "index and column": Case(
        lambda: named_index(as_column=False),
        "Rename the column",
        [changing(lambda handle: handle.obs.rename(columns={"id": "other"}, inplace=True))],
        APPEND,
    ),
    "index as column": Case(lambda: named_index(as_column=True), '"replace"', [REBUILD], APPEND),
    **{
        f"rebuild for {name}": Case(two(first, second), '"replace"', [REBUILD], APPEND)
        for name, (first, second) in {
            "a column": (AGES, {}),
            "raw": ({"raw": sample("a")}, {}),
            "a width": (PCA, {"obsm": {"p": np.ones((5, 3))}}),
            "gaps": ({"layout": "dense", "dtype": "i4"}, {"genes": "AB"}),
            "categories": [{"obs": {"k": pd.Categorical([k] * 5, ordered=True)}} for k in "xy"],
            "an empty column": ({"obs": {"k": [np.nan] * 5}}, {"obs": {"k": list("abcde")}}),
        }.items()
    },
}
QUICK = ("scales", "scales in an append", "reissue", "pattern on IDs")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_each_remedy_works(tmp_path, name):
    case = CASES[name]
    with warnings.catch_warnings(action="ignore"):
        files = save_all(case.samples(), tmp_path)
    for number, remedy in enumerate(case.remedies):
        target, given = tmp_path / f"{number}.zarr", files
        if "if_exists" in case.options:
            convert(files[:1], target)
            given = files[1:]
        with pytest.raises(BeamIOError) as refusal:
            convert(given, target, **case.options)
        assert case.advice in str(refusal.value)
        assert all(f"--accept {word}" in str(refusal.value) for word in remedy.get("accept", ()))
        result = convert(files if "if_exists" in remedy else given, target, **case.options | remedy)
        assert "accept" not in remedy or any("Accepted as" in note for note in result.notes)
        assert {name[0] for name in stored(target).obs_names} == {
            read(file).obs_names[0][0] for file in files
        }


@pytest.mark.slow
def test_a_sample_that_has_changed_converts_under_a_new_key_or_in_a_rebuild(target):
    serial.atlas([("donor", sample("a"))], target)
    with pytest.raises(BeamIOError, match=r'(?s)"replace".*key of its own'):
        serial.atlas([("donor", sample("b"))], target, **APPEND)
    assert serial.atlas([("other", sample("b"))], target, **APPEND).files == 1
    serial.atlas([("donor", sample("b"))], target, **REBUILD)
    assert_identical(stored(target), sample("b"))


@pytest.mark.parametrize(
    ("faulty", "mended", "value"),
    [("#REF!", "", None), ('"1,234"', "1234", 1234), ("lung, left", '"lung, left"', "lung, left")],
)
def test_a_cell_of_a_sheet_can_be_mended(tmp_path, faulty, mended, value):
    (sheet := tmp_path / "samples.csv").write_text(f"path,n\na.h5ad,{faulty}")
    with pytest.raises(BeamIOError, match=r"(?i)line 2"):
        OpenH5AD(samples=sheet)
    sheet.write_text(f"path,n\na.h5ad,{mended}")
    assert cells_of(OpenH5AD(samples=sheet).sheet.columns["n"]) == [value]


def test_an_h5mu_file_is_refused_and_one_of_its_modalities_converts(tmp_path, target):
    with h5py.File(file := save(sample(X=None), tmp_path / "a.h5mu"), "a") as h5:
        anndata.io.write_elem(h5.create_group("mod"), "rna", sample())
    with pytest.raises(UnreadableFile, match=r"(?s)a.h5mu is an h5mu file.*rna.*read_elem"):
        convert([file], target)
    with h5py.File(file) as h5:
        save(anndata.io.read_elem(h5["mod/rna"]), rna := tmp_path / "rna.h5ad")
    convert([rna], target)
    assert_identical(stored(target), sample())


@pytest.mark.slow
def test_one_of_several_genomes_converts(tmp_path, target):
    import scanpy

    file = cell_ranger(tmp_path / "filtered.h5", ["hg19", "mm10"], **V2)
    convert([save(data := scanpy.read_10x_h5(file, genome="mm10"), tmp_path / "a.h5ad")], target)
    np.testing.assert_array_equal(dense(stored(target).X), dense(data.X))


@pytest.mark.parametrize(
    ("path", "attribute", "droppable"),
    [("layers/l", "encoding-type", True), ("obs", "column-order", False)],
)
def test_drop_is_advised_only_for_damage_that_it_avoids(
    tmp_path, target, path, attribute, droppable
):
    with h5py.File(file := save(sample(layers={"l": sample().X}), tmp_path / "a.h5ad"), "a") as h5:
        del h5[path].attrs[attribute]
    with pytest.raises(UnreadableFile) as refusal:
        convert([file], target)
    assert ("with drop" in str(refusal.value)) == droppable
    if droppable:
        assert convert([file], target, drop=path).files == 1
