"""What a job does with what it finds at its target, as a table."""

import json
import math
from dataclasses import replace

import pytest
from msgspec import structs

from beam_io.errors import DamagedStore, TargetConflict
from beam_io.manifest.schema import (
    Manifest,
    Recipe,
    SavedArray,
    WriteResult,
    read_manifest,
    to_bytes,
)
from beam_io.manifest.sources import SourceRecord
from beam_io.manifest.states import DatasetState
from beam_io.targets.decision import Request, Store, Work, decide

ARRAY = SavedArray((4,), "<f8", (2,), None, None, ("time",), "/")
FILE = SourceRecord("a.nc", "mtime 1", 10, stamp=1, view="all", options={})
JOB, RESTARTED, EARLIER = "now-2", "now-1", "then-1"


def recipe(fingerprint="other", file=None, **fields):
    """By default that of the job itself, apart from the fingerprint."""
    source = structs.replace(FILE, **file or {})
    own = {"options": {"chunks": 2}, "sources": [source], "arrays": {"v": ARRAY}, "outline": "o"}
    return Recipe(fingerprint=fingerprint, **own | fields)


def manifest(made, job=EARLIER, format="netcdf"):
    result, state = WriteResult("out", 1, 0, 0, 0), DatasetState([], [], {})
    rest = {"zarr_format": 3, "compressor": "zstd", "result": result, "state": state, "objects": {}}
    return Manifest(**structs.asdict(made), format=format, job=job, **rest)


def store(made=None, job=EARLIER, format="netcdf", **fields):
    return Store("v1", job, manifest(made or SAME, job, format), **fields)


def work(made=None, job="then-2", **fields):
    return Work(job, (made or SAME).fingerprint, made or SAME, **fields)


def outcome(if_exists, found=None, left=None, now=None, **fields):
    request = Request("out", if_exists, JOB, "netcdf", now or SAME, **fields)
    try:
        decided = decide(request, found, left)
    except (TargetConflict, DamagedStore) as error:
        return f"refuse: {error}"
    return f"{decided.action}{' resumed' * decided.resumes}: {decided.note}"


SAME = recipe("same")
OTHER_OPTIONS = recipe(options={"chunks": 3})
TOUCHED = recipe(file={"version": "mtime 0"})
DAMAGED = Store(error=DamagedStore("It is damaged."))
OLDER = recipe("", {"stamp": None, "view": "", "options": None}, outline="")
OTHER_ARRAYS = {"v": structs.replace(ARRAY, chunks=(4,))}

TABLE = [
    # if_exists, the store, the unfinished work, more of the request, and how the outcome begins
    ("fail", None, None, {}, "create: "),
    ("fail", store(), None, {}, "refuse: out already holds a store"),
    ("fail", DAMAGED, None, {}, "refuse: out already holds a store"),
    ("fail", None, work(), {}, "refuse: Another job is writing out"),
    ("fail", None, work(exclusive=False), {}, "create: "),
    ("fail", None, work(job=RESTARTED), {}, "create resumed"),
    ("fail", store(job=RESTARTED), None, {}, "nothing: The store was complete already"),
    ("fail", None, work(job=JOB), {}, "create resumed"),
    ("fail", store(job=JOB), None, {}, "nothing: "),
    ("replace", None, work(), {}, "create: "),
    ("replace", DAMAGED, None, {}, "replace: "),
    ("replace", store(), work(replaces=True), {}, "replace: "),
    ("replace", store(), work(job=JOB, replaces=True), {}, "replace resumed"),
    ("replace", store(job=RESTARTED), None, {}, "replace: "),
    ("replace", store(job=RESTARTED, has_history=True), None, {}, "nothing: "),
    ("replace", store(TOUCHED, RESTARTED, has_history=True), None, {}, "replace: "),
    ("append", None, None, {}, "create: "),
    ("append", None, work(), {}, "create resumed"),
    ("append", None, work(TOUCHED), {}, "refuse: out cannot be resumed: these sources are changed"),
    ("append", store(), None, {}, "nothing: The store was complete already"),
    ("append", store(recipe()), None, {}, "refuse: Another job has committed to out"),
    ("append", store(TOUCHED), None, {"base": "v1"}, "continue: "),
    ("append", store(TOUCHED), None, {"base": "v0"}, "refuse: Another job has committed to out"),
    ("append", None, None, {"base": "v1"}, "refuse: Another job has committed to out"),
    ("append", store(TOUCHED), None, {"base": "v1", "idle": True}, "nothing: The store already"),
    ("append", store(TOUCHED), work(), {"base": "v1"}, "continue resumed"),
    ("update", store(TOUCHED), work(TOUCHED), {"base": "v1"}, "continue: Redone in full"),
    ("resume", None, None, {}, "create: "),
    ("resume", None, work(), {}, "create resumed"),
    ("resume", None, Work(EARLIER, "other"), {}, "refuse: out cannot be resumed: the job that"),
    ("resume", None, Work("", "", exclusive=False), {}, "create: Redone in full"),
    ("resume", DAMAGED, None, {}, "refuse: It is damaged"),
    ("resume", DAMAGED, work(replaces=True), {}, "replace resumed"),
    ("resume", Store(), None, {}, "refuse: out has no beam_io manifest"),
    ("resume", store(format="h5ad"), None, {}, "refuse: out was made from h5ad files"),
    ("resume", store(), None, {}, "nothing: The store was complete already"),
    ("resume", store(), work(TOUCHED), {}, "nothing: "),
    ("resume", store(), work(job=EARLIER, replaces=True), {}, "nothing: "),
    ("resume", store(recipe("same", outline="x")), None, {}, "replace: Redone in full: the arrays"),
    ("resume", store(TOUCHED), None, {"found_in": "v1"}, "nothing: "),
    ("resume", store(TOUCHED), None, {"found_in": "v0"}, "refuse: out is a finished store, but"),
    ("resume", store(OTHER_OPTIONS), None, {"found_in": "v1"}, "refuse: out is a finished store"),
    ("resume", store(OLDER), None, {"found_in": "v1"}, "nothing: "),
    (
        "resume",
        store(structs.replace(OLDER, arrays=OTHER_ARRAYS)),
        None,
        {"found_in": "v1"},
        "replace: Redone in full: an older release",
    ),
    ("resume", store(recipe(), foreign=("mask",)), None, {}, "refuse: Another tool has added mask"),
]


@pytest.mark.parametrize(("if_exists", "found", "left", "fields", "expected"), TABLE)
def test_the_decision(if_exists, found, left, fields, expected):
    assert outcome(if_exists, found, left, **fields).startswith(expected)


def test_an_append_says_nothing_of_the_claim_that_its_base_left():
    left = work(TOUCHED, job=EARLIER)
    assert outcome("append", store(TOUCHED), left, base="v1") == "continue: "


LOADED = recipe("same", {"version": "", "digest": "1"})
UNVERSIONED = recipe("same", {"version": ""})
CHANGES = [
    # The earlier job, this one, whether that is refused, and the cause
    (OTHER_OPTIONS, SAME, True, "chunks was 3 and is now 2"),
    (recipe(file={"options": {"x": "raw"}}), SAME, True, "x was 'raw' and is now None"),
    (TOUCHED, SAME, True, "these sources are changed: a.nc"),
    (recipe(file={"size": 9}), SAME, True, "these sources are changed: a.nc"),
    (recipe(sources=[FILE, FILE]), SAME, True, "these sources are changed: a.nc"),
    (recipe(file={"name": "b.nc"}), SAME, True, "new: a.nc; these sources are gone: b.nc"),
    (recipe(file={"version": "", "digest": "2"}), LOADED, True, "are changed: a.nc"),
    (recipe(file={"digest": "2", "function": "f"}), LOADED, False, "Apply has another function"),
    (recipe(file={"digest": "1"}), recipe("same", {"digest": "1", "size": 9}), False, "not shown"),
    (recipe(file={"stamp": 2}), SAME, False, "a.nc may have been rewritten"),
    (recipe(file={"view": "half"}), SAME, True, "these sources are changed: a.nc"),
    (recipe(evidence="e"), SAME, False, "compute other values"),
    (recipe(file={"version": ""}), UNVERSIONED, False, "there is no version of a.nc"),
    (OLDER, SAME, False, "an older release"),
]


@pytest.mark.parametrize(("earlier", "now", "refused", "cause"), CHANGES)
def test_a_resume_judges_unfinished_work_and_a_finished_store_alike(earlier, now, refused, cause):
    on_work = outcome("resume", None, work(earlier), now)
    on_store = outcome("resume", store(earlier), None, now)
    assert on_work.startswith("refuse: " if refused else "create: Redone in full")
    assert on_store.startswith("refuse: " if refused else "replace: Redone in full")
    assert cause in on_work
    assert cause in on_store


def test_a_manifest_keeps_what_strict_json_cannot():
    name, attrs = "caf\udce9.nc", {"low": -math.inf, "none": math.nan, "\udce9": 2**70}
    given = manifest(recipe(file={"name": name}, options={"attrs": attrs}))
    given = structs.replace(given, result=replace(given.result, notes=(name,)))
    found = read_manifest(to_bytes(given), "out")
    assert (found.sources, found.result) == (given.sources, given.result)
    assert repr(found.options) == repr(given.options)


@pytest.mark.parametrize("damage", [{"sources": [{"name": 1}]}, {"state": {}}, {"version": "3"}])
def test_a_manifest_of_the_wrong_types_is_damaged(damage):
    with pytest.raises(DamagedStore, match="The manifest of out is damaged"):
        read_manifest(json.loads(to_bytes(manifest(SAME))) | damage, "out")
