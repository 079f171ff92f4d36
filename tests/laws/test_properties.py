"""Seeded property tests, against serial readers."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st

from beam_io import SchemaConflict
from beam_io.limits import LIMITS
from tests.support import cells, climate, serial


@pytest.mark.slow
@given(st.data())
def test_tasks_cover_every_chunk_once_and_give_the_concatenation(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("grid")
    lengths = data.draw(st.lists(st.integers(0, 7), min_size=1, max_size=5).filter(sum))
    chunks = {dim: data.draw(st.sampled_from([-1, 1, 2, 3, 5])) for dim in ("time", "lat", "lon")}
    sizes = {"time": sum(lengths), "lat": 5, "lon": 4}
    shards = data.draw(
        st.none()
        | st.just(
            {
                d: -1 if n < 0 else n * data.draw(st.integers(1, 3))
                for d, n in chunks.items()
                if n <= sizes[d]
            }
        )
    )
    files = climate.series(folder, lengths, ny=5)
    elements = [
        (str(f), serial.open_one(f, data.draw(st.sampled_from(["staged", "memory"]))))
        for f in files
    ]
    with pytest.MonkeyPatch.context() as patch:
        # Limits this small send even these arrays through many tasks, or through scratch.
        for limit in ("direct_bytes", "slab_bytes", "tile_bytes"):
            patch.setattr(LIMITS, limit, data.draw(st.sampled_from([16, 200, 2**20])))
        patch.setattr(LIMITS, "small_store_bytes", 0)  # A small store has no job to inspect.
        run = serial.start_datasets(
            elements, target := folder / "a.zarr", chunks=chunks, shards=shards, gaps="ignore"
        )
    run.finish()

    array = zarr.open_group(target)["tas"]
    counts = [
        range(-(-n // unit))
        for n, unit in zip(array.shape, array.shards or array.chunks, strict=True)
    ]
    owners = collections.Counter(
        key for task in run.job.plan.tasks() for key in run.job.keys(task) if key.startswith("tas/")
    )
    assert owners == {"tas/c/" + "/".join(map(str, cell)): 1 for cell in itertools.product(*counts)}
    climate.assert_equal(climate.stored(target), climate.maps(0, sum(lengths), ny=5))
    assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["a.zarr"]


PACKINGS = [
    ("f4", {}),
    ("f8", {"_FillValue": -999.0}),
    ("f4", {"_FillValue": np.float32(1e20), "missing_value": np.float32(-1)}),
    ("i2", {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": np.int16(-1)}),
    ("i2", {"scale_factor": 0.02, "add_offset": 200.0, "_FillValue": np.int16(3)}),
    ("i1", {"_Unsigned": "true", "scale_factor": 0.5}),
    ("i4", {"_FillValue": np.int32(0)}),
    ("i4", {}),
]
HOURS = {"days": 24, "hours": 1, "minutes": 1 / 60}


@given(st.data())
def test_an_archive_equals_its_sources_or_is_refused_for_a_reason(tmp_path_factory, data):
    folder, random = tmp_path_factory.mktemp("archive"), np.random.default_rng(0)
    calendar = data.draw(st.sampled_from(["standard", "noleap", "360_day", "julian"]))
    year = data.draw(st.sampled_from([1850, 2000, 2500]))
    fault = data.draw(st.sampled_from([None, None, None, None, "calendar", "overlap", "absent"]))
    shared = data.draw(st.none() | st.sampled_from(PACKINGS))
    lengths = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    files, hour = [], 0
    for i, length in enumerate(lengths):
        faulty = fault if i == 1 else None
        hour -= 6 * (faulty == "overlap")
        unit, day = data.draw(st.sampled_from(sorted(HOURS))), data.draw(st.integers(1, 3))
        steps = np.round((hour + 6 * np.arange(length) - 24 * (day - 1)) / HOURS[unit], 2)
        hour += 6 * length
        time = {
            "units": f"{unit} since {year}-01-0{day}",
            "calendar": "all_leap" if faulty == "calendar" else calendar,
        }
        dtype, attrs = shared or data.draw(st.sampled_from(PACKINGS))
        dims = data.draw(st.permutations(["time", "y", "x"]))
        raw = random.integers(
            -2, 5, [{"time": length, "y": 2, "x": 2}[dim] for dim in dims]
        ).astype(dtype)
        variables = {
            "time": (("time",), steps, time),
            "v": (dims, raw, attrs),
            "run": ((), np.int32(data.draw(st.integers(0, 1))), {}),
        }
        variables |= {} if faulty == "absent" else {"w": (("time",), np.float32(steps), {})}
        format = data.draw(st.sampled_from(["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"]))
        files.append(climate.save_raw(folder / f"{len(lengths) - i}.nc", variables, format))
    options = {
        "materialize": data.draw(st.sampled_from(["staged", "memory"])),
        "zarr_format": data.draw(st.sampled_from([2, 3])),
        "compressor": data.draw(st.sampled_from(["zstd", "lz4", "none"])),
        "chunks": {"time": data.draw(st.integers(1, 5))},
    }
    target = folder / "a.zarr"
    if fault:
        with pytest.raises(SchemaConflict, match=fault):
            serial.netcdf(files, target, **options)
        assert not target.exists()
        return
    serial.netcdf(files, target, **options)
    store = climate.stored(target)
    assert store.sizes["time"] == sum(lengths)
    for file, stop, length in zip(files, np.cumsum(lengths), lengths, strict=True):
        climate.assert_holds(store, climate.read(file), at=slice(stop - length, stop))


ENCODINGS = {
    "kept": lambda ds: ds,
    "dropped": lambda ds: ds.drop_encoding(),
    "widened": lambda ds: ds.v.encoding.update(dtype="f8") or ds,
    "repacked": lambda ds: ds.v.encoding.update(dtype="i4", scale_factor=0.5, add_offset=1.0) or ds,
    "too narrow": lambda ds: ds.v.encoding.update(dtype="i1", scale_factor=100.0) or ds,
    "other units": lambda ds: ds.seen.encoding.update(units="minutes since 1999-01-01") or ds,
}
SELECTIONS = [{}, {"x": [2, 0]}, {"y": 1}, {"x": slice(None, None, -1)}]


@pytest.mark.slow
@given(st.data())
def test_staged_in_memory_and_loaded_inputs_give_the_same_store(tmp_path_factory, data):
    folder, random = tmp_path_factory.mktemp("routes"), np.random.default_rng(0)
    # Of two marks for a missing value, only stored numbers can tell which a file used.
    packings = [(dtype, attrs) for dtype, attrs in PACKINGS if "missing_value" not in attrs]
    files, clock = [], {"units": "hours since 2000-01-01"}
    for i, (dtype, attrs) in enumerate(
        data.draw(st.lists(st.sampled_from(packings), min_size=1, max_size=2))
    ):
        variables = {
            "time": (("time",), [2.0 * i, 2 * i + 1], clock),
            "seen": (("time", "y"), random.integers(0, 9, (2, 2)).astype("i4"), clock),
            "v": (("time", "y", "x"), random.integers(-2, 5, (2, 2, 3)).astype(dtype), attrs),
        }
        files.append(climate.save_raw(folder / f"{i}.nc", variables))
    change, selection = (
        ENCODINGS[data.draw(st.sampled_from(sorted(ENCODINGS)))],
        data.draw(st.sampled_from(SELECTIONS)),
    )

    def step(dataset):
        return change(dataset.isel(selection))

    serial.netcdf(files, staged := folder / "staged", step)
    serial.netcdf(files, memory := folder / "memory", step, materialize="memory")
    serial.datasets([(str(f), step(climate.read(f))) for f in files], loaded := folder / "loaded")
    assert climate.contents(staged) == climate.contents(memory) == climate.contents(loaded)
    climate.assert_equal(climate.stored(staged), climate.joined(files).isel(selection))


COLUMNS = {
    "count": lambda n, i: np.arange(n, dtype=("i1", "i8", "f4")[i % 3]),
    "flag": lambda n, i: np.arange(n) % 2 == i % 2,
    "kind": lambda n, i: pd.Categorical(
        [None if j == 1 else f"k{(i + j) % 3}{i % 2}" for j in range(n)]
    ),
    "text": lambda n, i: np.array([f"t{i}{j}" for j in range(n)], object),
    "maybe": lambda n, i: pd.array([None if j == 0 else j for j in range(n)], "Int32"),
}


@pytest.mark.slow
@given(st.data())
def test_an_atlas_equals_anndata_concat(tmp_path_factory, data):
    folder, samples = tmp_path_factory.mktemp("atlas"), []
    same_genes = data.draw(st.booleans())
    for i in range(data.draw(st.integers(1, 4))):
        rows = data.draw(st.integers(1, 6))
        genes = (
            "CAB"
            if same_genes
            else data.draw(
                st.permutations(["A", *data.draw(st.sets(st.sampled_from("BCDE")).map(sorted))])
            )
        )
        layout, dtype = (
            data.draw(st.sampled_from(sorted(cells.LAYOUTS))),
            data.draw(st.sampled_from(["u1", "i4", "f4", "f8"])),
        )
        names = sorted(data.draw(st.sets(st.sampled_from(sorted(COLUMNS)))))
        sample = cells.sample(
            f"s{i}_", rows, genes, layout, dtype, {name: COLUMNS[name](rows, i) for name in names}
        )
        if dtype.startswith("f"):
            sample.X = sample.X * np.dtype(dtype).type(0.3)
        sample.layers["twice"] = scipy.sparse.csr_matrix(cells.dense(sample.X) * 2)
        sample.obsm["pca"] = np.full((rows, 2), i, "f4")
        sample.obsp["near"] = scipy.sparse.eye(rows, k=-1, format="csc")
        samples.append(sample)
    files = cells.save_all(samples, folder)
    options = {
        "join": data.draw(st.sampled_from(["outer", "inner"])),
        "label": "file",
        "index_unique": data.draw(st.sampled_from([None, "-"])),
    }
    layout = {
        "zarr_format": data.draw(st.sampled_from([2, 3])),
        "chunk_rows": data.draw(st.integers(1, 3)),
    }
    serial.h5ad(files, target := folder / "a.zarr", qc=True, **layout, **options)
    if data.draw(st.booleans()):
        serial.h5ad(
            files, other := folder / "b.zarr", materialize="memory", qc=True, **layout, **options
        )
    else:
        loaded = [(file.stem, cells.read(file)) for file in files]
        serial.atlas(loaded, other := folder / "b.zarr", qc=True, **layout, **options)
    assert climate.contents(target) == climate.contents(other)
    found, expected = cells.stored(target), cells.concatenated(files, pairwise=True, **options)
    if scipy.sparse.issparse(found.X):
        # Among sparse files, anndata gives a dense file's absent genes NaN, and this gives zero.
        expected.X = np.nan_to_num(cells.dense(expected.X))
    cells.assert_concatenation(found, expected)
    values = np.nan_to_num(cells.dense(expected.X))  # A gene that a dense file lacks is no value.
    totals = [cells.dense(sample.X).sum(axis=1, dtype="f8") for sample in samples]
    np.testing.assert_allclose(found.obs["total_counts"], np.concatenate(totals))
    np.testing.assert_array_equal(found.var["n_cells_by_counts"], (values != 0).sum(axis=0))
