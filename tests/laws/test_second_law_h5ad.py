"""How an archive is cut into files does not matter, for h5ad.

Each example invents studies with different genes, publishes each in some style and layout, and
chooses options. The store must be what scanpy makes of the studies' counts in memory, however small
the parts in which the job works.
"""

import numpy as np
import pytest

from beam_io.limits import LIMITS
from tests.support import studies
from tests.support.cells import LAYOUTS, dense, save_all, stored

SMALL_PARTS = {"band_elements": 700, "screened_cells": 16, "matrix_shard_bytes": 4096}


def invent(random):
    layouts = ["dense"] if random.random() < 0.3 else list(LAYOUTS)
    truths = []
    for name in "abc"[: random.integers(1, 4)]:
        others = 6 + random.permutation(studies.GENES - 6)[: random.integers(130, 155)]
        how = random.choice(layouts), random.choice(["f4", "f4", "i4", "u2"])
        truths.append(studies.counts_of(name, random.integers(30, 60), np.r_[:6, others], *how))
    return truths


def choose(random, seed):
    """The first example has every option, and the others about two thirds."""
    every = {"normalize": float(random.choice([1e4, 500])), "log1p": True, "n_top_genes": 25}
    every |= {"mads": 2.001, "genes_only": True, "min_cells": 12, "join": "inner", "shuffle": seed}
    return {name: value for name, value in every.items() if not seed or random.random() < 0.65}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_the_store_is_what_scanpy_gives_in_memory(tmp_path, target, seed):
    random = np.random.default_rng(seed)
    truths, options = invent(random), choose(random, seed)
    expected = studies.in_memory(truths, **options)

    files = save_all(
        [studies.published(t, random.choice(studies.STYLES)) for t in truths], tmp_path
    )
    if mads := options.pop("mads", None):
        options["keep_cells"] = studies.keep_cells(mads)
    if options.pop("genes_only", False):
        options["keep_genes"] = "kind == 'gene'"
    options |= {"qc_vars": {"mt": "^MT-"}} if mads or seed % 2 else {"qc": True}
    options["materialize"] = "memory" if seed % 5 == 4 else "staged"
    with LIMITS.using(**SMALL_PARTS if seed % 3 != 2 else {}):
        studies.convert(files, target, chunk_rows=7, **studies.READING, **options)

    atlas = stored(target)
    assert sorted(atlas.obs_names) == sorted(expected.obs_names)
    assert sorted(atlas.var_names) == sorted(expected.var_names)
    expected = expected[atlas.obs_names, atlas.var_names]
    # A dense store has NaN for the genes that a file lacks.
    np.testing.assert_allclose(np.nan_to_num(dense(atlas.X)), dense(expected.X), rtol=1e-6)
    if "normalize" in options or "log1p" in options:
        assert atlas.X.dtype == np.float32
    assert {name: atlas.uns.get(name) for name in ("log1p", "hvg")} == {
        name: expected.uns.get(name) for name in ("log1p", "hvg")
    }
    for name in ["total_counts", "n_genes_by_counts", *["pct_counts_mt"] * ("qc_vars" in options)]:
        np.testing.assert_allclose(atlas.obs[name], expected.obs[name], rtol=1e-6)
    for name in ("total_counts", "n_cells_by_counts", "mean_counts"):
        np.testing.assert_allclose(atlas.var[name], expected.var[name], rtol=1e-5)
    if "qc_vars" in options:
        assert set(atlas.var_names[atlas.var["mt"]]) == set(studies.IDS[:6]) & {*atlas.var_names}
    if "n_top_genes" in options:
        studies.assert_same_genes(atlas.var, expected.var)
