"""Filtering and shuffling cells against scanpy and annbatch, and annbatch's loader on both stores.

python -m benchmarks.cells filter|shuffle SOURCE_FOLDER    a peer's side of a job
python -m benchmarks.cells load STORE                      prints the cells read per second
"""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import xxhash
import zarr

from benchmarks.measure import BEAM_IO, TARGET, WORK, inputs, measure, warm
from benchmarks.turns import OURS, Effort, take_turns

KEEP, MIN_CELLS = "n_genes_by_counts >= 1300", 3
GOALS = {"filtered": 3, "shuffled": 1.5}
LOADER_GOAL = 0.9
_PEER = [sys.executable, "-m", "benchmarks.cells"]
_LOADED_CELLS = 200_000


def _filter_in_memory(folder: str) -> None:
    import scanpy

    def metrics(data: anndata.AnnData) -> tuple[pd.DataFrame, pd.DataFrame]:
        return scanpy.pp.calculate_qc_metrics(data, percent_top=None, log1p=False)

    files = sorted(Path(folder).iterdir())
    atlas = anndata.concat([anndata.read_h5ad(file) for file in files], join="outer")
    atlas.obs = atlas.obs.assign(**metrics(atlas)[0])
    atlas = atlas[atlas.obs.eval(KEEP)].copy()
    scanpy.pp.filter_genes(atlas, min_cells=MIN_CELLS)
    atlas.var = metrics(atlas)[1]
    anndata.settings.auto_shard_zarr_v3 = False
    anndata.settings.zarr_write_format = 2
    atlas.write_zarr(TARGET)


def _with_zarrs() -> None:
    """annbatch recommends these codecs, and is several times slower without them."""
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def _preshuffle(folder: str) -> None:
    import annbatch

    _with_zarrs()
    files = sorted(Path(folder).iterdir())
    annbatch.DatasetCollection(TARGET).add_adatas(files, rng=np.random.default_rng(0))


def _datasets(store: str | Path) -> list[anndata.AnnData]:
    """annbatch keeps one or more in a store."""
    root = zarr.open_group(store, mode="r")
    groups = [root] if "X" in root else [group for _, group in sorted(root.groups())]
    return [
        anndata.AnnData(anndata.io.sparse_dataset(group["X"]), anndata.io.read_elem(group["obs"]))
        for group in groups
    ]


def _load(store: str) -> None:
    import annbatch

    _with_zarrs()
    random = np.random.default_rng(0)
    loader = annbatch.Loader(
        batch_size=4096, chunk_size=32, preload_nchunks=256, shuffle=True, rng=random
    )
    cells, start = 0, time.perf_counter()
    for number, batch in enumerate(loader.add_adatas(_datasets(store))):
        if not number:
            start = time.perf_counter()
        elif (cells := cells + batch["X"].shape[0]) >= _LOADED_CELLS:
            break
    print(cells / (time.perf_counter() - start))


def _digest(in_order: bool) -> str:
    """Of each cell's annotations and values, and if `in_order`, of that order and of var."""
    frames = []
    for data in _datasets(TARGET):
        weights = np.random.default_rng(0).integers(1, 2**20, data.n_vars).astype("f8")
        sums = [data.X[i : i + 20_000] @ weights for i in range(0, data.n_obs, 20_000)]
        obs = data.obs.drop(columns="src_path", errors="ignore")
        frames.append(obs.assign(checksum=np.concatenate(sums)))
    obs = pd.concat(frames)
    var = anndata.io.read_elem(zarr.open_group(TARGET, mode="r")["var"]) if in_order else None
    state = xxhash.xxh3_128()
    for frame in (obs.sort_index(),) if var is None else (obs, var.drop(columns="mean_counts")):
        numbers = frame.select_dtypes("number").astype("f8").round(6)
        state.update(frame.assign(**numbers)[sorted(frame)].to_csv(header=False).encode())
    return state.hexdigest()


def _commands(name: str, folder: Path) -> dict[str, list[Any]]:
    ours = [*BEAM_IO, "h5ad", folder, "--target", TARGET]
    if name != "filtered":
        return {OURS: [*ours, "--shuffle", 0], "annbatch": [*_PEER, "shuffle", folder]}
    ours += ["--qc", "--keep-cells", KEEP, "--min-cells", MIN_CELLS]
    ours += ["--zarr-format", 2, "--compressor", "lz4"]
    return {OURS: ours, "anndata + scanpy": [*_PEER, "filter", folder]}


def compare(name: str, effort: Effort) -> dict[str, Any]:
    commands = _commands(name, folder := inputs("cells", effort.scale))
    return take_turns(commands, folder, effort, lambda: _digest(name == "filtered"))


def loader(effort: Effort) -> dict[str, float]:
    """Returns the cells that annbatch loads in a second, from each tool's shuffled store."""
    commands = _commands("shuffled", inputs("cells", effort.scale))
    stores = {tool: WORK / f"shuffled by {tool}.zarr" for tool in commands}
    for tool, store in stores.items():
        measure(commands[tool])
        shutil.rmtree(store, ignore_errors=True)
        TARGET.rename(store)
    rates: dict[str, list[float]] = {tool: [] for tool in stores}
    for _ in range(effort.runs):
        for tool, store in stores.items():
            warm(store)  # beam-io's writer drops what it writes from the page cache.
            rates[tool].append(float(measure([*_PEER, "load", store]).output))
    for store in stores.values():
        shutil.rmtree(store)
    return {tool: statistics.median(own) for tool, own in rates.items()}


if __name__ == "__main__":
    sides: dict[str, Callable[[str], None]]
    sides = {"filter": _filter_in_memory, "shuffle": _preshuffle, "load": _load}
    sides[sys.argv[1]](sys.argv[2])
