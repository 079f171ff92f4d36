"""Which simulations may follow each other in one series, by their CMIP and CORDEX attributes."""

import pytest

from beam_io import SchemaConflict
from tests.support import serial
from tests.support.climate import assert_equal, assert_no_store, maps, save_all, stored


def cmip6(experiment, member="r1i1p1f1", parent=("historical", "r1i1p1f1"), model="CESM2"):
    return {
        "source_id": model,
        "experiment_id": experiment,
        "variant_label": member,
        "parent_experiment_id": parent[0],
        "parent_variant_label": parent[1],
    }


def cmip5(experiment, realization, **more):
    rip = {"realization": realization, "initialization_method": 1, "physics_version": 1}
    return {"model_id": "ACCESS1-0", "experiment_id": experiment} | rip | more


def cordex(experiment, driver):
    return {"model_id": "RCA4", "experiment_id": experiment, "driving_model_id": driver}


CONTROL = ("piControl", "r1i1p1f1")
HISTORICAL = cmip6("historical", parent=CONTROL)
BRANCH = cmip6("ssp585", "r1i1p1f2")
OVERSHOOT = cmip6("ssp534-over", "r1i1p1f2", ("ssp585", "r1i1p1f2"))
FROM_R1 = {"parent_experiment_id": "historical", "parent_experiment_rip": "r1i1p1"}


def in_turn(folder, simulations):
    return save_all([maps(3 * i).assign_attrs(own) for i, own in enumerate(simulations)], folder)


@pytest.mark.parametrize(
    "simulations",
    [
        [HISTORICAL, BRANCH, OVERSHOOT],
        [cmip5("historical", 1), cmip5("rcp85", 2, **FROM_R1)],
        [cmip5("historical", 1.0), cmip5("rcp85", "01", model_id="access1.0")],
        [cordex("historical", "MPI"), cordex("rcp45", "MPI")],
        [{"source_id": "UoM-CMIP-1-2-0"}, {"source_id": "UoM-REMIND-MAGPIE-ssp585-1-2-1"}],
    ],
    ids=["branches", "CMIP5 branch", "spellings", "CORDEX", "forcing"],
)
def test_a_simulation_is_continued(tmp_path, target, simulations):
    files = in_turn(tmp_path, simulations)
    serial.netcdf(files[:-1], target)
    serial.netcdf(files[-1:], target, if_exists="append")
    assert_equal(stored(target), maps(0, 3 * len(files)))
    assert serial.netcdf(files, target, if_exists="replace").files == len(files)


@pytest.mark.parametrize(
    ("key", "simulations"),
    [
        ("variant_label", [HISTORICAL, cmip6("historical", "r2i1p1f1", CONTROL)]),
        ("variant_label", [HISTORICAL, cmip6("ssp585", "r2i1p1f1", ("historical", "r2i1p1f1"))]),
        ("variant_label", [HISTORICAL, BRANCH, cmip6("ssp585", "r2i1p1f2")]),
        ("source_id", [HISTORICAL, cmip6("ssp585", model="MIROC6")]),
        ("experiment_id", [HISTORICAL, cmip6("ssp126"), cmip6("ssp585")]),
        ("driving_model_id", [cordex("historical", "MPI"), cordex("rcp45", "CNRM")]),
    ],
)
def test_other_simulations_are_refused_in_a_new_store_and_in_an_append(
    tmp_path, target, key, simulations
):
    files = in_turn(tmp_path, simulations)
    with pytest.raises(SchemaConflict, match=f"one series: {key} is"):
        serial.netcdf(files, target)
    assert_no_store(target)
    serial.netcdf(files[:-1], target)
    with pytest.raises(SchemaConflict, match=f"one series: {key} is .*the store"):
        serial.netcdf(files[-1:], target, if_exists="append")


def test_variables_of_two_experiments_are_not_merged(tmp_path, target):
    other = maps(names=["pr"]).assign_attrs(cmip6("amip", parent=("no parent", "no parent")))
    files = save_all([maps().assign_attrs(HISTORICAL), other], tmp_path)
    with pytest.raises(SchemaConflict, match="one series: experiment_id is"):
        serial.netcdf(files, target)
    serial.netcdf(files, target, accept="spliced-members")
    assert set(stored(target)) == {"tas", "pr"}
