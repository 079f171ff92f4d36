"""How a store came about does not matter, for the options that compute from an atlas's values.

Each example brings studies into a store by a random history of appends, some of which stop halfway
and are run again. The store must be what one fresh job gives.
"""

import os

import numpy as np
import pytest

from beam_io import OpenH5AD, WriteToAnnDataZarr
from beam_io.limits import LIMITS
from tests.support import serial, slow, studies
from tests.support.cells import assert_same, assert_same_frame, dense, save_all, stored

READING = studies.READING | {"keep_genes": "kind == 'gene'", "drop": ["raw", "layers"]}


def start(files, target, **options):
    opened = serial.Pipeline().create(list(map(str, files))) | OpenH5AD(**READING)
    return serial.Run(opened, WriteToAnnDataZarr(target, **options))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 10))])
def test_any_history_leaves_what_one_fresh_job_gives(tmp_path, seed):
    random = np.random.default_rng(seed)
    layout = "dense" if seed % 4 == 3 else "csr"
    # The first study lacks genes, which a sparse store gains later.
    genes = [np.arange(150 if layout == "csr" else 160), None, np.arange(160)[::-1]]
    truths = [studies.counts_of(n, 30, own, layout) for n, own in zip("abc", genes, strict=True)]
    # The study that brings them has the first one's columns of var, as new genes must.
    styles = random.choice(studies.STYLES, 2)[[0, 0, 1]]
    files = save_all(map(studies.published, truths, styles), tmp_path)
    every = {"normalize": 1e4, "log1p": True, "shuffle": 1, "keep_cells": studies.keep_cells(3)}
    options = {name: own for name, own in every.items() if not seed or random.random() < 0.6}
    options |= {"n_top_genes": 20, "qc_vars": {"mt": "^MT-"}, "chunk_rows": 8}
    options["zarr_format"] = 2 if seed % 3 == 1 else 3
    start(files, tmp_path / "fresh", **options).finish()

    target, append = tmp_path / "grown", {"if_exists": "append", "new_genes": "add"}
    for end in sorted({1, random.integers(1, 3), 3}):
        first, again = (
            (options, options | {"if_exists": "resume"}) if end == 1 else (append, append)
        )
        with LIMITS.using(matrix_shard_bytes=4096):
            if not seed or random.random() < 0.6:
                stopped = start(files[:end], target, **first)
                (stopped.write_first if random.random() < 0.7 else stopped.write)()
                first = again
            start(files[:end], target, **first).finish()
        os.utime(files[0], (end, end))

    fresh, grown = stored(tmp_path / "fresh"), stored(target)
    assert grown.shape == fresh.shape
    grown = grown[fresh.obs_names, fresh.var_names]
    np.testing.assert_array_equal(dense(grown.X), dense(fresh.X), strict=True)
    assert_same_frame(grown.obs, fresh.obs)
    for name in ("highly_variable", "mt", "total_counts", "n_cells_by_counts"):
        assert list(grown.var[name]) == list(fresh.var[name]), name
    for name in studies.HVG[1:]:
        np.testing.assert_allclose(grown.var[name], fresh.var[name], 1e-9, 1e-12, err_msg=name)
    for name in ("log1p", "hvg"):
        assert_same(grown.uns.get(name), fresh.uns.get(name))
