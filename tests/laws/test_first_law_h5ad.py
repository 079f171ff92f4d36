"""Nothing is lost or relabelled, for h5ad.

Each example invents a truth: cells with counts of genes. Its files and AnnData stores tell that
truth in the ways that real ones do, some of which cannot be stacked. Either the job is refused
before it writes, or the store is checked against the truth. Sources that tell it plainly must
convert.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from beam_io import BeamIOError, OpenH5AD
from tests.support import serial, slow, stores
from tests.support.cells import LAYOUTS, cells_of, dense, sample, save_all, stored

SYMBOLS = np.array([f"{'MT-' * (i < 3)}G{i}" for i in range(30)], object)
IDS = np.array([f"ENSG{i:011}" for i in range(30)], object)
TWISTS = ("logs", "ids", "other ids", "dots", "no mt", "no x", "reissue", "no age", "donors")


@dataclass
class Truth:
    """Of one file. Its cells and genes are known by numbers, which only the test can interpret."""

    cells: np.ndarray
    genes: np.ndarray
    counts: np.ndarray
    donor: str


def invent(random, twist):
    """The second file has the twist."""
    truths, files = [], []
    for number in range(random.integers(2, 4)):
        own = twist if number == 1 else None
        cells = 100 * number + np.arange(random.integers(4, 9))
        genes = np.r_[np.arange(3), 3 + random.permutation(27)[: random.integers(22, 28)]]
        counts = random.poisson(2, (len(cells), 30)) * random.choice([1, 1, 0.5])
        counts[:, :3] *= random.choice([1, 30], (len(cells), 1))
        if own == "reissue":
            cells[:3], counts[:3], genes = (
                truths[0].cells[:3],
                truths[0].counts[:3],
                truths[0].genes,
            )
        genes = genes[3:] if own == "no mt" else genes
        donor = ["1.1", "1.10" if own == "donors" else "1.2", "2.1"][number]
        truths.append(Truth(cells, genes, counts, donor))
        files.append(tell(random, truths[-1], own))
    return truths, files


def tell(random, truth, twist):
    x, names, ids = truth.counts[:, truth.genes], SYMBOLS[truth.genes], IDS[truth.genes]
    if twist == "logs":
        x = np.log1p(x / x.sum(axis=1, keepdims=True) * 1e4)
    elif twist == "other ids":
        names = np.roll(names, 1)
    elif twist in ("ids", "dots"):
        names = ids if twist == "ids" else [name.replace("-", ".") for name in names]
    x = LAYOUTS[random.choice(list(LAYOUTS))](x.astype(random.choice(["f4", "f8"])))
    obs = {"cell": truth.cells} | ({} if twist == "no age" else {"age": truth.cells % 7})
    data = sample("", len(truth.cells), names, obs=obs, var={"id": ids}, X=x)
    data.obs_names = [f"barcode{cell % 100}" for cell in truth.cells]
    data.X = None if twist == "no x" else data.X
    return data


def choose(random, twist):
    filters = ["pct_counts_mt < 30 or cell % 100 == 0", "age > 1"]
    options = {"join": random.choice(["outer", "inner"]).item(), "index_unique": "-"}
    options |= {"qc_vars": {"mt": "^MT-"}} if twist != "no x" else {}
    if twist in ("dots", "no mt", "no age") or (random.random() < 0.5 and twist != "no x"):
        options["keep_cells"] = filters[twist == "no age"]
    return options | ({"shuffle": 1} if random.random() < 0.3 else {})


def expected_cells(truths, keep_cells):
    """By cell, its truth, its counts and its mitochondrial share."""
    for truth in truths:
        for cell, counts in zip(truth.cells, truth.counts, strict=True):
            measured = np.where(np.isin(np.arange(30), truth.genes), counts, 0)
            share = counts[:3].sum() / (counts[:3].sum() + measured[3:].sum()) * 100
            wanted = cell % 7 > 1 if keep_cells == "age > 1" else share < 30 or cell % 100 == 0
            if wanted or not keep_cells:
                yield cell, (truth, measured, share)


def assert_true(atlas, truths, options):
    expected = dict(expected_cells(truths, options.get("keep_cells")))
    assert sorted(atlas.obs["cell"]) == sorted(expected), "each wanted cell, once"
    genes = [list(IDS).index(own) for own in atlas.var["id"]]
    combine = set.union if options["join"] == "outer" else set.intersection
    assert sorted(genes) == sorted(combine(*(set(t.genes) for t in truths))), "each gene, once"
    owners, counts, shares = zip(*(expected[cell] for cell in atlas.obs["cell"]), strict=True)
    np.testing.assert_array_equal(np.nan_to_num(dense(atlas.X)), np.array(counts)[:, genes])
    assert list(map(str, cells_of(atlas.obs["donor"]))) == [truth.donor for truth in owners]
    if "qc_vars" in options:
        np.testing.assert_allclose(atlas.obs["total_counts"], np.sum(counts, axis=1))
        np.testing.assert_allclose(atlas.obs["pct_counts_mt"], shares)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
@pytest.mark.parametrize("twist", [None, *TWISTS])
def test_the_store_is_true_or_the_job_is_refused(tmp_path, target, twist, seed):
    random = np.random.default_rng([seed, *str(twist).encode()])
    truths, samples = invent(random, twist)
    files, options = save_all(samples, tmp_path), choose(random, twist)
    if random.random() < 0.5:
        at, zarr_format = random.integers(len(files)), random.choice([2, 3]).item()
        files[at] = stores.save_cells(samples[at], files[at].with_suffix(".zarr"), zarr_format)
    rows = {"path": files, "donor": [truth.donor for truth in truths]}
    pd.DataFrame(rows).to_csv(sheet := tmp_path / "samples.csv", index=False)
    opener = OpenH5AD(random.choice(["staged", "memory"]).item(), samples=sheet)
    try:
        serial.atlas(list(serial.Pipeline() | opener), target, **options)
    except BeamIOError:
        assert twist not in (None, "donors")
        assert not target.parent.exists()
    else:
        assert_true(stored(target), truths, options)
