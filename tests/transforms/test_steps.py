"""What crosses the shuffle for many files stays small, and all of it arrives."""

import json
import pickle
import tracemalloc
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

from beam_io.transforms.planner_memory import InParts
from beam_io.transforms.steps import Group, Send, Step, all_items, items, shared
from beam_io.values import Packed
from tests.support import serial
from tests.support.formats import Archive


@dataclass(frozen=True)
class Report:
    number: int
    grid: tuple[bytes]


def batches_of(reports, share):
    step = Step(lambda report: [Send("out", report, share=share)], outputs=["out"])
    return list((serial.Pipeline().create(reports) | step).out)


@pytest.mark.parametrize("light", [range(0), range(600), range(0, 600, 2)])
def test_items_of_any_size_arrive_once_under_their_keys(light):
    # Enough bytes for several releases.
    sizes = {number: 100_000 if number % 50 == 0 else 9000 for number in range(600)}
    with beam.Pipeline("FnApiRunner") as p:
        sent = (
            p
            | beam.Create(sizes.items(), reshuffle=False)
            | Step(
                lambda e: [Send("out", (e[0], bytes(e[1])), e[0] % 7, light=e[0] in light)],
                outputs=["out"],
            )
        )
        arrived = (
            sent.out
            | Group()
            | beam.FlatMap(lambda group: [(group[0], n, len(b)) for n, b in items(group)])
        )
        assert_that(arrived, equal_to([(n % 7, n, size) for n, size in sizes.items()]))


def test_a_batch_holds_what_its_items_repeat_once():
    repeated = (np.random.default_rng(0).bytes(2000),)
    reports = [Report(number, repeated) for number in range(1000)]
    batches = batches_of(reports, share=False)
    assert list(all_items(batches)) == list(all_items(batches)) == reports
    assert len(pickle.dumps(batches)) < 50 * len(reports)


def test_gathering_loses_no_report_and_shares_their_parts():
    grid = np.random.default_rng(0).bytes(50_000)
    batches = [
        batch
        for numbers in np.split(np.arange(5000), [0, 2500, 3200, 3900, 4999])
        for batch in batches_of([Report(n, (grid,)) for n in numbers.tolist()], share=True)
    ]
    assert len(pickle.dumps(batches)) < 10 * len(grid)
    for _ in range(2):  # A retried step reads the same elements again.
        reports = shared(batches)
        assert sorted(report.number for report in reports) == list(range(5000))
        assert len({id(report.grid) for report in reports}) == 1


def test_what_goes_in_parts_arrives_equal_and_shares_what_it_shared():
    records = [(number, str(number)) for number in range(2 * Packed.PART + 1)]
    by_name, axis = {record[1]: record for record in records}, object()
    others = [[axis]] * len(records)
    whole = records, tuple(records), by_name, by_name
    *arrived, axis, others = pickle.loads(pickle.dumps(InParts((*whole, axis, others))))
    assert tuple(arrived) == whole
    assert list(arrived[2]) == list(by_name)
    assert arrived[2] is arrived[3]
    assert all(one is axis for (one,) in others)


def test_parts_take_little_memory_beside_their_records():
    tracemalloc.start()
    try:
        records = [(f"file {number}", (number,)) for number in range(20 * Packed.PART)]
        held, _ = tracemalloc.get_traced_memory()
        pickle.dumps(InParts(records))
        assert tracemalloc.get_traced_memory()[1] < 1.25 * held
    finally:
        tracemalloc.stop()


def test_a_store_is_the_same_whether_its_plan_goes_whole_or_in_parts(kind, tmp_path, monkeypatch):
    archive = Archive.make(kind, tmp_path / "in")
    archive.convert(archive.files, tmp_path / "whole", **archive.small_chunks)
    monkeypatch.setattr(Packed, "PART", 1)
    archive.convert(archive.files, tmp_path / "parts", **archive.small_chunks)
    archive.assert_stored(tmp_path / "parts")
    whole, parts = (
        json.loads(next((tmp_path / name).rglob("beam_io_manifest.json")).read_text())
        for name in ("whole", "parts")
    )
    assert (parts["sources"], parts["objects"]) == (whole["sources"], whole["objects"])
