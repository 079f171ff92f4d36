"""What a target holds, as xarray or anndata reads it. No code of the product takes part."""

import contextlib
import functools
import hashlib
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from zarr.core.buffer.cpu import Buffer

from tests.faults.jobs import SHAPES
from tests.support import cells, climate, references

_NO_READER_ASKS_FOR = (".beam_io", "beam_io_manifest")


class Wrong(AssertionError):
    pass


class Judge:
    def __init__(self, sources):
        self._sources, self._verdicts = sources, {}
        self._expected = functools.cache(self._expected)

    def holding(self, objects, job, candidates):
        """Returns the one of `candidates`, which are tuples of sources, that is stored, or None.

        The reader runs once for each distinct set of bytes.
        """
        seen = {
            key: data
            for key, data in sorted(objects.items())
            if not any(name in key for name in _NO_READER_ASKS_FOR)
        }
        root = {key: data for key, data in seen.items() if "/" not in key}
        if job.references == "json":
            seen = {
                key: json.dumps(json.loads(data)["refs"]).encode() for key, data in root.items()
            }
        if not (_references_open(root) if job.references else _opens(tuple(root.items()))):
            return None
        digest = hashlib.sha256(repr(seen).encode()).digest()
        known = self._verdicts.get(digest)
        if known is None or known not in candidates:
            known = self._verdicts[digest] = self._read(seen, job, candidates)
        return known

    def _read(self, objects, job, candidates):
        try:
            if job.references:
                found = _referenced(objects, job)
            elif job.suffix == "nc":
                found = climate.stored(_store(objects), consolidated=not job.icechunk)
            else:
                found = cells.stored(_store(objects))
        except Exception as error:
            raise Wrong(f"the store opens, but cannot be read: {error!r}") from error
        for names in candidates:
            with contextlib.suppress(AssertionError):
                self._compare(found, job, names)
                return names
        raise Wrong(f"the store opens, and is none of {candidates}:\n{found}")

    def _compare(self, found, job, names):
        expected = self._expected(job.suffixes, names)
        if job.suffix == "nc":
            climate.assert_equal(found, expected)
            return
        if "shuffle" in job.options:
            assert sorted(found.obs_names) == sorted(expected.obs_names)
            expected = expected[found.obs_names]
        cells.assert_concatenation(found, expected)
        if job.options.get("qc"):
            for metric, values in _metrics(expected, axis=1).items():
                np.testing.assert_array_equal(found.obs[metric], values)
            for metric, values in _metrics(expected, axis=0).items():
                assert np.allclose(found.var[metric], values)

    def _expected(self, suffixes, names):
        paths = [[self._sources / f"{name}.{own}" for name in names] for own in suffixes]
        if suffixes == ("h5ad",):
            return cells.concatenated(*paths)
        first, *others = map(climate.joined, paths)
        if suffixes == SHAPES["gaps"]:
            return first.sortby("time").resample(time="D").asfreq()
        return xr.concat([first, *others], "member") if others else first


def _metrics(data, axis):
    counts = cells.dense(data.X)
    totals, found = counts.sum(axis), (counts != 0).sum(axis)
    if axis == 1:
        return {"total_counts": totals, "n_genes_by_counts": found}
    return {
        "total_counts": totals,
        "n_cells_by_counts": found,
        "mean_counts": totals / len(counts),
        "pct_dropout_by_counts": 100 - 100 * found / len(counts),
    }


def _store(objects):
    buffers = {key: Buffer.from_bytes(data) for key, data in objects.items()}
    return zarr.storage.MemoryStore(buffers, read_only=True)


def _referenced(objects, job):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, job.store)
        for key, data in objects.items():
            path = target if job.references == "json" else target / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return references.read(target)


def _references_open(root):
    try:
        return bool([json.loads(data) for data in root.values()])
    except json.JSONDecodeError:
        return False


@functools.cache
def _opens(root_objects):
    try:
        with warnings.catch_warnings(action="ignore"):
            zarr.open_group(_store(dict(root_objects)), mode="r")
    except (FileNotFoundError, zarr.errors.GroupNotFoundError):
        return False
    except json.JSONDecodeError as error:
        if not error.doc.startswith("beam_io is replacing"):
            raise
        return False
    except ValueError as error:
        if "closed until beam_io has finished an append" not in str(error):
            raise
        return False
    return True
