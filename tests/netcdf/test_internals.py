"""What beam_io assumes of the private parts of xarray and dask, one test for each use."""

import dask.array
import numpy as np
import pytest
import xarray as xr

from beam_io.netcdf import xarray_internals
from beam_io.netcdf.compute import dask_internals
from beam_io.netcdf.compute.dask_arrays import Computed

XARRAY = "xarray has changed: adapt beam_io/netcdf/xarray_internals.py"
DASK = "dask has changed: adapt beam_io/netcdf/compute/dask_internals.py"
VALUES = np.arange(12.0).reshape(3, 4)


class Counted(xarray_internals.OuterIndexedArray):
    shape, dtype, reads = VALUES.shape, VALUES.dtype, 0

    def read_outer(self, key):
        self.reads += 1
        return xr.Variable(("y", "x"), VALUES)[key].values.copy()


@pytest.fixture(params=["as_lazy_data", "as_opened_data"])
def lazy(request):
    return (array := Counted()), xr.Variable(("y", "x"), getattr(array, request.param)())


def test_a_lazy_variable_reads_only_once_its_values_are_asked_for(lazy):
    array, variable = lazy
    selected = variable[[2, 0], [1, 3]]
    assert array.reads == 0, XARRAY
    assert selected.values.tolist() == [[9, 11], [1, 3]], XARRAY


def test_opened_data_keeps_what_it_loads_and_can_be_changed():
    variable = xr.Variable(("y", "x"), (array := Counted()).as_opened_data())
    variable[0, 0] = 7
    assert (variable.values[0, 0], variable.values[0, 1], array.reads) == (7, 1, 1), XARRAY


def test_an_unread_result_shares_its_memory_as_a_numpy_array_does():
    def changed(data):
        whole = xr.Variable(("y", "x"), data)
        others = whole.copy(deep=False), whole.copy(), whole[1:].T, whole[[2, 0]], whole[0, 0]
        whole[1].values[...] = -1
        whole[[0, 2], 0] = -2
        whole[xr.Variable("p", [0, 2]), xr.Variable("p", [1, 3])] = -3
        return [variable.values.tolist() for variable in (whole, *others)]

    unread = xarray_internals.UnreadResult(Counted().as_lazy_data())
    assert changed(unread) == changed(VALUES.copy()), XARRAY


def test_an_unread_variable_is_overwritten_unless_a_selection_shares_its_data(lazy):
    _, variable = lazy
    assert xarray_internals.overwrite_unread(variable, Counted()), XARRAY
    twin, last = variable.copy(deep=False), Counted()
    assert xarray_internals.overwrite_unread(variable, last), XARRAY
    assert xarray_internals.pending_read(twin).array is last, XARRAY
    row = variable[0]
    assert not any(xarray_internals.overwrite_unread(v, Counted()) for v in (variable, row)), XARRAY
    xarray_internals.read_in_parts(row)
    assert row.values.tolist() == [0, 1, 2, 3] and xarray_internals.pending_read(variable), XARRAY


def test_what_a_selection_would_read_is_found_unread(lazy):
    array, variable = lazy
    assert xarray_internals.pending_read(variable[1, 1:3]) == (
        array,
        (1, slice(1, 3, 1)),
        False,
    ), XARRAY
    found = xarray_internals.pending_read(variable.T)
    assert found and found.array is array and found.vectorized, XARRAY
    assert np.array_equal(VALUES[found.key], VALUES.T) and array.reads == 0, XARRAY
    assert xarray_internals.pending_read(variable.load()) is None, XARRAY


def test_the_innermost_array_is_the_lazy_one_and_then_the_loaded_one(lazy):
    array, variable = lazy
    assert xarray_internals.innermost_array(variable[1:].T) is array, XARRAY
    assert type(xarray_internals.innermost_array(variable.load())) is np.ndarray, XARRAY


def test_data_is_shared_unread(lazy):
    array, variable = lazy
    xarray_internals.share_data(other := xr.Variable(("y", "x"), 0 * VALUES), variable)
    assert array.reads == 0 and np.array_equal(other.values, VALUES), XARRAY


def test_attributes_stay_the_object_that_was_set():
    xarray_internals.set_attrs_object(variable := xr.Variable((), 1), attrs := {"units": "K"})
    assert variable.attrs is attrs, XARRAY


def test_scalar_coordinates_are_added_as_xarray_would():
    dataset = xr.Dataset({"v": (("y", "x"), VALUES)}, {"y": [1, 2, 3]}, {"title": "t"})
    scalars = {"model": xr.Variable((), "a"), "run": xr.Variable((), 1)}
    found = xarray_internals.with_scalar_coords(dataset, scalars)
    assert found.identical(dataset.assign_coords(scalars)), XARRAY
    assert list(dataset.variables) == ["v", "y"], XARRAY


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_times_are_decoded_as_by_the_public_function(calendar):
    numbers, attrs = np.array([0.5, 59]), {"units": "days since 2001-01-01", "calendar": calendar}
    expected = xr.decode_cf(xr.Dataset({"t": ("n", numbers, attrs)})).t.values
    found = xarray_internals.decode_times(numbers, **attrs)
    assert found.dtype == expected.dtype and (found == expected).all(), XARRAY


@pytest.fixture
def chunked():
    return xr.DataArray(dask.array.from_array(VALUES, (2, 4), f"{dask_internals.TRACED}-1"))


@pytest.mark.parametrize(
    ("step", "kind", "method"),
    [
        (lambda a: a, "read", ""),
        (lambda a: xr.full_like(a, 2), "constant", ""),
        (lambda a: a[1:], "move", ""),
        (lambda a: a.T, "move", ""),
        (lambda a: xr.concat([a, a], "dim_0"), "move", ""),
        (lambda a: a.clip(1, 2), "adjust", ""),
        (lambda a: a.astype("f4"), "adjust", ""),
        (lambda a: a.mean(), "summary", "mean"),
        (lambda a: a.max(), "summary", "maximum"),
        (lambda a: a.min(), "summary", "minimum"),
        (lambda a: a + 1, "unknown", ""),
    ],
)
def test_layers_are_known_by_their_names(chunked, step, kind, method):
    array = step(chunked).data
    found = dask_internals.operation_of(array, array.name)
    assert (found.kind, found.method) == (kind, method), DASK


def test_the_condition_of_where_gives_no_values(chunked):
    array = dask.array.where(chunked.data > 1, chunked.data, 0)
    assert list(dask_internals.operation_of(array, array.name).inputs) == [chunked.data.name], DASK


def test_graphs_that_index_read_or_work_by_chunk_are_told_from_others(chunked):
    assert dask_internals.is_indexing(chunked[1:].data.name), DASK
    assert not dask_internals.is_indexing(chunked.T.data.name), DASK
    read = xr.Dataset({"v": (("y", "x"), VALUES)}).chunk(y=1).v[1:].T
    assert dask_internals.only_reads(read.data), DASK
    assert not dask_internals.only_reads((read + 1).data), DASK


@pytest.mark.parametrize("window", [3, 300])
def test_the_sums_of_a_rolling_window_are_quicker_and_the_very_same(window):
    values = np.random.default_rng(0).normal(size=(700, 2)).astype("f4")
    values[350, 0] = np.nan
    rolled = xr.DataArray(values).chunk(dim_0=400).rolling(dim_0=window, min_periods=2).mean().data
    tasks = [node.task for node in dask_internals.nodes_of(rolled).values()]
    words = [repr(task[0]) for task in tasks if isinstance(task, tuple)]
    assert all(any(word in own for own in words) for word in ("_sum", "reshape")), DASK
    np.testing.assert_array_equal(Computed.of(rolled, "a mean").read()[0], rolled.compute())


def test_a_task_tells_what_it_needs_and_a_held_array_becomes_a_read(chunked):
    nodes = dask_internals.nodes_of(array := (chunked + 1).data)
    (need,) = (last := nodes[array.name, 0, 0]).needs
    assert last.size == VALUES[:2, :4].nbytes, DASK
    assert nodes[need].task().tolist() == VALUES[:2, :4].tolist(), DASK


def test_each_layer_tells_its_array(chunked):
    array = chunked.astype("f4").data
    assert dask_internals.layer_arrays(array) == {
        chunked.data.name: ((3, 4), "f8", ((2, 1), (4,)), (2, 4)),
        array.name: ((3, 4), "f4", ((2, 1), (4,)), (2, 4)),
    }, DASK


@pytest.mark.parametrize("step", [lambda v: v[1:, [0, 2]], lambda v: v.T, lambda v: v.copy()[0]])
def test_a_watched_array_reports_the_selections_that_xarray_makes(chunked, step):
    plain, repeated = xr.Variable(("0", "1"), VALUES), []

    def watcher(name, result, select):
        repeated.append((name, select(plain).values.tolist()))
        return result

    step(xr.Variable(plain.dims, dask_internals.WatchedArray.of(chunked.data, watcher)))
    assert repeated == [(chunked.data.name, step(plain).values.tolist())], DASK
