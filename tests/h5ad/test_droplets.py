"""Scales and reissues, on samples with the depths, gene levels and barcodes of droplet data."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from beam_io import SchemaConflict
from tests.support import serial, slow
from tests.support.cells import dense, save_all, stored

CELLS, GENES = 60, 2400
LEVELS = np.random.default_rng(0).lognormal(0, 2, GENES)
LEVELS /= LEVELS.sum()


def counts(seed, depth=3000):
    random = np.random.default_rng(seed)
    means = np.outer(random.lognormal(np.log(depth), 0.5, CELLS), LEVELS)
    return random.poisson(means * random.gamma(2, 0.5, means.shape)).astype(float)


def barcodes(seed, form="{}-1"):
    letters = np.random.default_rng(seed).choice(list("ACGT"), (CELLS, 16))
    return [form.format("".join(own)) for own in letters]


def cells(x, names, **slots):
    obs, var = (pd.DataFrame(index=own) for own in (names, [f"g{n}" for n in range(x.shape[1])]))
    return anndata.AnnData(scipy.sparse.csr_matrix(x, dtype="f4"), obs, var, **slots)


def elements(*matrices):
    return [(n, cells(x, barcodes(n))) for n, x in enumerate(matrices)]


def normalised(x, total=1e4):
    sums = x.sum(axis=1, keepdims=True)
    return x / sums * (total or np.median(sums))


def logs(x, total=1e4):
    return np.log1p(normalised(x, total))


def half(x):
    return x[:, ::2]


def without_soup(x):
    return np.maximum(x - 0.2 * x.sum(axis=1, keepdims=True) * LEVELS, 0)


def shared_out(x):
    return x * np.random.default_rng(0).choice([1, 0.5, 1 / 3], x.shape, p=[0.8, 0.1, 0.1])


NOT_COUNTS = {
    "normalised, then fewer genes": lambda x: half(normalised(x)),
    "logs of corrected counts, then fewer genes": lambda x: half(logs(without_soup(x))),
    "rounded logs": lambda x: logs(x).round(2),
    "base 10": lambda x: logs(x) / np.log(10),
    "by gene length": lambda x: normalised(x, 1e6) / np.linspace(0.5, 5, GENES),
    "logs in half of the cells": lambda x: np.vstack([x[:30], logs(x[30:])]),
}


@pytest.mark.parametrize("kind", NOT_COUNTS)
def test_values_without_a_mark_or_one_total_are_told_from_counts(target, kind):
    x = NOT_COUNTS[kind](counts(1))
    with pytest.raises(SchemaConflict, match="X holds whole counts in key 0 but"):
        serial.atlas(elements(counts(0), x), target)
    with pytest.raises(SchemaConflict, match="qc needs counts"):
        serial.atlas(elements(x), target, qc=True)


@pytest.mark.parametrize("correct", [without_soup, shared_out])
def test_fractional_counts_stay_counts_beside_the_whole_ones_that_they_came_from(target, correct):
    x = correct(counts(1))
    data = cells(x, barcodes(1), layers={"before": counts(1)}, uns={"log1p": {"base": 2}})
    serial.atlas([*elements(counts(0)), (1, data)], target, qc=True)
    np.testing.assert_allclose(stored(target).obs["total_counts"][CELLS:], x.sum(axis=1), 1e-5)
    with pytest.raises(SchemaConflict, match="fractional counts in key 0 but normalised values"):
        serial.atlas(elements(x, normalised(counts(2))), target, if_exists="replace")


OTHER_TOTALS = {
    "a million": (logs, lambda x: logs(x, 1e6)),
    "the median": (logs, lambda x: logs(x, None)),
    "none": (logs, np.log1p),
    "not logged": (normalised, lambda x: normalised(x, 1e6)),
    "fewer genes": (lambda x: half(logs(x)), lambda x: half(logs(x, 1e6))),
}


@pytest.mark.parametrize("kind", OTHER_TOTALS)
def test_values_normalised_to_different_totals_are_refused(target, kind):
    both = elements(*(change(counts(n)) for n, change in enumerate(OTHER_TOTALS[kind])))
    with pytest.raises(SchemaConflict, match="normalise the files to one total"):
        serial.atlas(both, target)
    serial.atlas(both[:1], target)
    with pytest.raises(SchemaConflict, match=r"total.* in the store but"):
        serial.atlas(both, target, if_exists="append")


@pytest.mark.parametrize("total", [1e4, None, slow(1e6)])
def test_files_that_were_logged_alike_join_whatever_their_depth(target, total):
    shallow, deep, cut = (logs(counts(depth, depth), total) for depth in (300, 30000, 3000))
    serial.atlas(elements(shallow, deep, half(cut)), target)
    np.testing.assert_allclose(
        dense(stored(target).X).sum(), shallow.sum() + deep.sum() + half(cut).sum(), 1e-5
    )


REISSUES = {
    "with a prefix": lambda: cells(counts(0), barcodes(0, "S1_{}")),
    "merged": lambda: cells(
        np.vstack([counts(5), counts(0)]), barcodes(5, "{}-1-0") + barcodes(0, "{}-1-1")
    ),
    "corrected": lambda: cells(without_soup(counts(0)), barcodes(0)),
    "aligned again": lambda: cells(counts(0) + counts(9, 60), barcodes(0)),
}


@pytest.mark.parametrize("reissue", REISSUES)
def test_a_reissue_with_other_names_or_values_is_refused(tmp_path, target, reissue):
    files = save_all([cells(counts(0), barcodes(0)), REISSUES[reissue]()], tmp_path)
    with pytest.raises(SchemaConflict, match=r"both \S+s0.h5ad and \S+s1.h5ad"):
        serial.h5ad(files, target, index_unique="_")
    serial.h5ad(files[:1], target, index_unique="_")
    with pytest.raises(SchemaConflict, match=r"both \S+s1.h5ad and the store"):
        serial.h5ad(files, target, if_exists="append")


@pytest.mark.parametrize("depth", [3000, slow(2), slow(10**6)])
def test_other_cells_with_the_same_barcodes_join_and_their_names_do_not_repeat(
    tmp_path, target, depth
):
    samples = [cells(counts(n, depth), barcodes(0, f"S{n}_{{}}")) for n in range(3)]
    files = save_all(samples, tmp_path)
    notes = serial.h5ad(files[:2], target).notes
    notes += serial.h5ad(files, target, if_exists="append").notes
    assert not [note for note in notes if "Warning" in note]
    assert list(stored(target).obs_names) == [name for own in samples for name in own.obs_names]
