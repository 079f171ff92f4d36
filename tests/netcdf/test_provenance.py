"""The records in the encodings of datasets and variables."""

import pickle

import pytest
import xarray as xr

from beam_io.netcdf.method import method_of, with_method
from beam_io.netcdf.provenance import KEY, DatasetProvenance, VariableProvenance
from tests.netcdf.test_alike import opened, write


@pytest.fixture
def dataset(tmp_path):
    return opened([write(tmp_path / "a.nc", steps=2)], drop_variables=["absent"])[0]


def test_each_encoding_has_one_key_of_ours(dataset):
    for owner in (dataset, *dataset.variables.values()):
        assert [key for key in owner.encoding if key.startswith("beam_io")] == [KEY]


def test_records_last_as_long_as_their_encodings(dataset):
    for kept in (dataset.copy(deep=True), dataset.isel(lon=0), pickle.loads(pickle.dumps(dataset))):
        assert DatasetProvenance.of(kept).unmatched == ("absent",)
        assert VariableProvenance.of(kept.sst.variable).lineage.name == "sst"
    dropped = dataset.drop_encoding()
    assert DatasetProvenance.of(dropped) == DatasetProvenance()
    assert VariableProvenance.of(dropped.sst.variable) == VariableProvenance()


def test_encodings_can_be_compared_as_pangeo_forge_does(dataset):
    copy = pickle.loads(pickle.dumps(dataset))
    assert VariableProvenance.of(copy.time.variable).float_times
    assert (dataset.time.encoding[KEY] == copy.time.encoding[KEY]) is False
    assert (dataset.encoding == copy.encoding) is True


def test_a_method_is_added_to_one_dataset_and_not_to_its_copies():
    copy = (dataset := with_method(xr.Dataset(), token="t", sel={"x": "1"})).copy()
    assert method_of(with_method(copy, apply="f", rename={})) == (
        '{"sel": {"x": "1"}, "apply": "f"}',
        "t",
    )
    assert method_of(dataset) == ('{"sel": {"x": "1"}}', "t")
