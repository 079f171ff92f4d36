"""Counts are not stacked with logged or scaled values, and only counts get metrics."""

import json
import shutil

import numpy as np
import pytest
import scipy.sparse

from beam_io import OpenH5AD, SchemaConflict
from beam_io.h5ad.read.describing import describe
from beam_io.hdf5 import chunks
from tests.support import ROOT, released, serial, slow
from tests.support.cells import LAYOUTS, dense, sample, save, save_all, stored

GENES = [f"g{i}" for i in range(60)]


def counts_of(name):
    return np.random.default_rng(list(name.encode())).poisson(1.5, (20, 60)).astype("f4")


def normalised(counts):
    return counts / counts.sum(axis=1, keepdims=True) * 1e4


def noisy(counts):
    """Fractions in which no arithmetic can be found."""
    return counts * np.random.default_rng(0).uniform(0.2, 0.3, counts.shape)


def made(name, change=lambda counts: counts, layout="csr", raw=False, **slots):
    data = sample(name, 20, GENES, X=LAYOUTS[layout](change(counts_of(name))), **slots)
    if raw:
        data.raw = made(name)
    return data


def logged(name, **options):
    return made(name, lambda counts: np.log1p(normalised(counts)), **options)


NOT_COUNTS = {
    "marked in uns": lambda: made("b", noisy, uns={"log1p": {"base": 2}}),
    "counts in raw": lambda: made("b", noisy, raw=True),
    "counts in a layer": lambda: made("b", noisy, layers={"umi": counts_of("b")}),
    "one total": lambda: made("b", lambda counts: np.log1p(normalised(noisy(counts)))),
    "dense": lambda: logged("b", layout="dense"),
    "by column": lambda: logged("b", layout="csc"),
    "fewer genes": lambda: logged("b")[:, :40].copy(),
    "base 2": lambda: made("b", lambda counts: np.log2(1 + counts)),
    "not logged": lambda: made("b", normalised),
    "scaled": lambda: made("b", lambda counts: counts - counts.mean(axis=0), "dense"),
}


@pytest.mark.parametrize("materialize", ["staged", slow("memory")])
@pytest.mark.parametrize("kind", NOT_COUNTS)
def test_other_values_neither_join_counts_nor_get_metrics(tmp_path, target, kind, materialize):
    files = save_all([made("a"), NOT_COUNTS[kind]()], tmp_path)
    with pytest.raises(SchemaConflict, match=r"(?s)whole counts in \S+s0.h5ad but .*s1.h5ad.*--x"):
        serial.h5ad(files, target, materialize=materialize)
    with pytest.raises(SchemaConflict, match=r"qc needs counts, but X holds .*s1.h5ad"):
        serial.h5ad(files[1:], target, materialize=materialize, qc=True)
    assert not target.parent.exists()


@pytest.mark.parametrize("change", [noisy, lambda c: c / 2, lambda c: noisy(c) * 100])
def test_fractional_counts_are_counts(target, change):
    samples = [made("a", uns={"log1p": {"base": 2}}), made("b", change)]
    serial.atlas(list(enumerate(samples)), target, qc=True)
    totals = np.vstack([dense(data.X) for data in samples]).sum(axis=1)
    np.testing.assert_allclose(stored(target).obs["total_counts"], totals, 1e-6)


def test_logs_join_logs_whatever_shows_them_to_be_logs(target):
    samples = [logged("a"), NOT_COUNTS["counts in raw"](), made("c", noisy)]
    assert serial.atlas(list(enumerate(samples)), target).files == 3
    with pytest.raises(
        SchemaConflict, match="logs with a total of 10,000 in the store but negative"
    ):
        serial.atlas([(3, made("d", lambda counts: counts - 1.5))], target, if_exists="append")


def test_raw_and_layers_keep_to_one_scale_too(target):
    samples = [made("a", raw=True), made("b")]
    samples[1].raw = logged("b")
    with pytest.raises(SchemaConflict, match=r"(?s)raw/X holds whole counts.*--drop raw\)"):
        serial.atlas(list(enumerate(samples)), target)


def test_a_filter_on_sums_needs_counts_and_one_on_genes_does_not(target):
    with pytest.raises(SchemaConflict, match="keep_cells needs counts"):
        serial.atlas([(0, logged("a"))], target, keep_cells="total_counts > 5")
    serial.atlas([(0, logged("a"))], target, keep_cells="n_genes_by_counts > 46")
    assert len(stored(target)) == ((counts_of("a") > 0).sum(axis=1) > 46).sum()


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("kind", ["marked in uns", "dense", slow("counts in raw"), slow("scaled")])
def test_an_append_goes_by_the_stores_scale(target, kind, recorded):
    """Earlier releases did not record it."""
    serial.atlas([(0, NOT_COUNTS[kind]())], target)
    if not recorded:
        manifest = json.loads((path := next(target.rglob("beam_io_manifest.json"))).read_text())
        del manifest["state"]["scales"]
        path.write_text(json.dumps(manifest))
    with pytest.raises(SchemaConflict, match=r"X holds .* in the store but whole counts in key 1"):
        serial.atlas([(1, made("a", raw=True))], target, if_exists="append")


def test_a_released_store_of_counts_takes_no_logs(tmp_path, target):
    shutil.unpack_archive(ROOT / "tests/stores/version-1-jobs.tar.xz", tmp_path, filter="data")
    shutil.copytree(tmp_path / "h5ad-staged-3", target)

    def step(handle):
        data = handle.to_memory()
        data.X, data.uns["log1p"] = np.log1p(dense(data.X)), {}
        return data

    with pytest.raises(SchemaConflict, match="whole counts in the store"):
        serial.h5ad(released.sources(tmp_path, "h5ad")[2:], target, step, if_exists="append")


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize(
    ("x", "marked"), [(None, True), ("raw", False), ("layers/half", False), ("layers/logs", True)]
)
def test_the_mark_of_logs_stays_only_while_it_is_true(tmp_path, target, x, marked, materialize):
    data = logged("a", uns={"log1p": {"base": np.e}, "other": 1})
    data.layers.update(half=counts_of("a") / 2, logs=data.X)
    data.raw = made("a")
    urls = serial.Pipeline().create([str(save(data, tmp_path / "a.h5ad"))])
    notes = serial.atlas(list(urls | OpenH5AD(materialize, x=x)), target).notes
    assert set(stored(target).uns) == {"other", *["log1p"] * marked}
    assert any("Left out uns/log1p" in note for note in notes) != marked


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_judging_a_file_reads_next_to_none_of_it(tmp_path, monkeypatch, layout):
    x = LAYOUTS[layout](scipy.sparse.random(2000, 1000, 0.5, rng=0).ceil().toarray())
    file = save(sample(rows=2000, genes=[*map(str, range(1000))], X=x), tmp_path / "a.h5ad")
    (element,) = serial.Pipeline().create([str(file)]) | OpenH5AD()
    sizes, read_into = [], chunks.read_into

    def counted(dataset, region, out):
        sizes.append(out.size * (dataset.name in ("/X", "/X/data")))
        read_into(dataset, region, out)

    monkeypatch.setattr(chunks, "read_into", counted)
    list(describe(*element, lambda _: False))
    assert 0 < sum(sizes) < x.size / 50
