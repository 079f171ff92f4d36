"""The first law: nothing is lost or relabelled.

Every value of every source is in the store, under attributes that are true of it, unless the user
asked to leave it out or the result names it as left out. A refusal satisfies the law, so an archive
without a fault must also convert. The reference is xarray and the netCDF library on each file.

A new kind of archive is an entry in `FAULTS` or `ODDITIES`, and a new user's step one in `STEPS`.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_io import SchemaConflict
from tests.support import climate, serial, slow, stores

PACKINGS = [
    ("f4", {}),
    ("f8", {"_FillValue": -999.0}),
    ("i2", {"scale_factor": 0.25, "add_offset": 273.0, "_FillValue": np.int16(1)}),
    ("i2", {"scale_factor": -0.5, "add_offset": 200.0, "missing_value": np.int16(3)}),
    ("i1", {"_Unsigned": "true", "scale_factor": 0.5}),
    ("i4", {"_FillValue": np.int32(0)}),
]
SPELLINGS = {
    "units": ["K", "kelvin"],
    "standard_name": ["air_temperature", "air_temperature "],
    "positive": ["up", "UP"],
    "cell_methods": ["area: time: mean", "area: mean time:mean"],
}
"""Attributes that say what the values are. All in a list say the same."""


@dataclass
class File:
    """What one file will hold. Its numbers are unlike those of any other file."""

    member: str
    hours: list[int]
    packing: tuple
    attrs: dict
    lat: list[float] = field(default_factory=lambda: [-30.0, 0.0, 30.0])
    epoch: int = 1
    transposed: bool = False
    height: float = 2.0

    def save(self, folder, number, clock, calendar):
        dtype, packing = self.packing
        raw = (12 * number + np.arange(len(self.hours) * 3).reshape(-1, 3)).astype(dtype)
        dims, raw = (("lat", "time"), raw.T) if self.transposed else (("time", "lat"), raw)
        units = {"units": f"hours since 2000-01-0{self.epoch}", "calendar": calendar}
        variables = {
            clock: (("time",), np.array(self.hours) - 24.0 * (self.epoch - 1), units),
            "lat": (("lat",), self.lat, {}),
            "tas": (dims, raw, packing | self.attrs),
            "height": ((), self.height, {}),
        }
        path = folder / f"tas_{self.member}_{99 - min(self.hours) // 6}.nc"
        return climate.save_raw(path, variables, unlimited=["time"])


ODDITIES = {
    "packed": lambda file, pick: vars(file).update(packing=pick(PACKINGS)),
    "epoch": lambda file, pick: vars(file).update(epoch=2),
    "transposed": lambda file, pick: vars(file).update(transposed=True),
    "scalar": lambda file, pick: vars(file).update(height=10.0),
    "spelled": lambda file, pick: file.attrs.update({k: v[1] for k, v in SPELLINGS.items()}),
    "described": lambda file, pick: file.attrs.update(comment="reprocessed"),
    "silent": lambda file, pick: file.attrs.pop(pick(list(SPELLINGS)[1:]), None),
}
"""What an ordinary archive may have in some of its files."""
FAULTS = {
    "no units": lambda file: file.attrs.pop("units"),
    "units": lambda file: file.attrs.update(units="degC"),
    "standard_name": lambda file: file.attrs.update(standard_name="dew_point_temperature"),
    "positive": lambda file: file.attrs.update(positive="down"),
    "cell_methods": lambda file: file.attrs.update(cell_methods="area: mean time: maximum"),
    "member": lambda file: vars(file).update(member="r7"),
    "overlap": lambda file: file.hours.insert(0, file.hours[0] - 6),
    "unordered overlap": lambda file: file.hours.append(file.hours[0] - 6),
    "repeat": lambda file: file.hours.append(file.hours[-1]),
    "flipped": lambda file: file.lat.reverse(),
}
"""What the last file may have that calls for a refusal."""


@dataclass(frozen=True)
class Step:
    """A user's step, which the job and the reference both run on each file."""

    function: Callable
    false: tuple[str, ...] = ()
    """Attributes of 'tas' that the step makes false, and so the store must not have."""
    refused: bool = False
    """Whether the job may be refused though the archive has no fault."""


def in_place(dataset):
    dataset["tas"].values = dataset["tas"].values * 1.37
    return dataset


STEPS = {
    "none": Step(lambda ds: ds),
    "selected": Step(lambda ds: ds.sel(lat=slice(0, 90))),
    "against the axis": Step(lambda ds: ds.sel(lat=slice(90, 0)), refused=True),
    "celsius": Step(lambda ds: ds.assign(tas=ds.tas - 273.15), false=tuple(SPELLINGS)),
    "in place": Step(in_place, false=tuple(SPELLINGS)),
    "masked": Step(lambda ds: ds.assign(tas=ds.tas.where(ds.lat > -10))),
    "zonal": Step(lambda ds: ds.assign(tas=ds.tas.max("lat")), false=("cell_methods",)),
}


@st.composite
def archives(draw, fault):
    def pick(choices):
        return draw(st.sampled_from(choices))

    members = ["r1", "r2"][: 2 if fault == "member" else pick([1, 2])]
    ends = np.cumsum([0, *draw(st.lists(st.integers(2, 3), min_size=2, max_size=3))])
    packing, attrs = pick(PACKINGS), {key: own[0] for key, own in SPELLINGS.items()}
    files = [
        File(member, list(range(6 * a, 6 * b, 6)), packing, attrs | {"comment": "as measured"})
        for a, b in itertools.pairwise(ends)
        for member in members
    ]
    for file in files[-len(members) :] if not fault and draw(st.booleans()) else ():
        file.hours = [hour + 12 for hour in file.hours]
    for oddity in draw(st.lists(st.sampled_from(sorted(ODDITIES)), max_size=4)):
        ODDITIES[oddity](pick(files), pick)
    if fault in SPELLINGS:
        # A silent file contradicts nobody, so one must say what the faulty file denies.
        files[0].attrs.setdefault(fault, SPELLINGS[fault][0])
    if fault:
        FAULTS[fault](files[-1])
    return files, len(members) > 1


def check_the_law(folder, data, fault, step):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    files, ensemble = data.draw(archives(fault))
    clock = "time" if ensemble else pick("time", "valid_time")
    calendar, target = pick("standard", "360_day"), folder / "store.zarr"
    paths = [file.save(folder, i, clock, calendar) for i, file in enumerate(files)]
    sources = [stores.like_file(path, pick(None, None, 2, 3)) for path in paths]
    options = {"materialize": pick("staged", "memory"), "chunks": {"time": pick(1, 4)}}
    options |= {"concat_dim": ["member", "time"]} if ensemble else {}
    options |= {"gaps": pick("warn", "fill")}
    # The store of an append keeps the first file's packing and scalars, which others may not fit.
    appends = len({repr((f.packing, f.height)) for f in files}) == 1
    # Nor can it give integers a mark for filled steps.
    appends &= options["gaps"] == "warn" or files[0].packing[0] != "i1"
    earlier, notes = sources[: -2 if ensemble else -1], []
    try:
        for some in [earlier, sources] if appends and pick(False, True) else [sources]:
            result = serial.netcdf(some, target, step.function, if_exists="append", **options)
            notes += result.notes
    except SchemaConflict:
        assert fault or step.refused
        return
    store, places = climate.stored(target), {}
    assert all(store.sizes.values())
    assert len(set(store[clock].values)) == store.sizes["time"]
    given = {str(time) for path in paths for time in climate.read(path)[clock].values}
    filled = [at for at, time in enumerate(store[clock].values) if str(time) not in given]
    assert store.tas.isel(time=filled).isnull().all(), "a filled step has values"
    assert len(filled) == sum(gap.steps for gap in result.filled)
    if options["gaps"] == "fill" and not fault:
        assert len(set(np.diff(store[clock].values))) == 1 or clock != "time"
    for key, same in SPELLINGS.items():
        assert all(file.attrs.get(key, same[0]) in same for file in files), f"mixed {key}"
    for file, path in zip(files, paths, strict=True):
        source = step.function(climate.read(path))
        places[file.member] = places.get(file.member, set(range(2))) & holders(store, source, clock)
        assert places[file.member], f"the store lacks values of {path.name}"
        assert_true_of(store.tas.attrs, source.tas.attrs, step.false, " ".join(notes))
    assert len(set(map(min, places.values()))) == len(places), "two members share a place"


def holders(store, source, clock):
    """The members of the store that have every value of the source at its times."""
    steps = {str(time): i for i, time in enumerate(store[clock].values)}
    at, found = [steps[str(time)] for time in source[clock].values], set()
    for member in range(store.sizes.get("member", 1)):
        try:
            climate.assert_holds(store.isel(member=member, missing_dims="ignore"), source, at=at)
        except AssertionError:
            continue
        found.add(member)
    return found


def assert_true_of(stored, given, false, notes):
    assert not stored.keys() & false
    for key, value in stored.items():
        same = SPELLINGS[key] if value in SPELLINGS.get(key, ()) else [value]
        assert given.get(key) in same, key
    for key in given.keys() - stored.keys():
        assert key in notes, f"{key} was left out in silence"


@pytest.mark.parametrize(
    "step", [own if own in ("none", "celsius") else slow(own) for own in STEPS]
)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_an_ordinary_archive_keeps_every_value_and_meaning(tmp_path_factory, step, data):
    check_the_law(tmp_path_factory.mktemp("law"), data, None, STEPS[step])


@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data())
def test_no_fault_gives_a_wrong_store(tmp_path_factory, fault, data):
    step = data.draw(st.sampled_from(list(STEPS.values())))
    check_the_law(tmp_path_factory.mktemp("law"), data, fault, step)
