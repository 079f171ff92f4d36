"""What crosses the shuffle for many files stays small, and all of it arrives."""

import pickle
from dataclasses import dataclass, replace

import apache_beam as beam
import numpy as np
from apache_beam.testing.util import assert_that, equal_to

from beam_io.planning.inputs import Pool
from beam_io.transforms.bales import Bale, BaleByKey, Gather, unbaled


@dataclass(frozen=True)
class Report:
    number: int
    grid: bytes

    def shared(self, intern):
        return replace(self, grid=intern(self.grid))


def test_items_of_any_size_arrive_once_under_their_keys():
    # Enough bytes for several releases, and some items that are too large to bale.
    sizes = {number: 100_000 if number % 50 == 0 else 9000 for number in range(600)}
    with beam.Pipeline("FnApiRunner") as p:
        arrived = (
            p
            | beam.Create(sizes.items(), reshuffle=False)
            | beam.MapTuple(lambda number, size: (number % 7, (number, bytes(size))))
            | beam.ParDo(BaleByKey())
            | beam.GroupByKey()
            | beam.FlatMapTuple(lambda key, bales: [(key, n, len(b)) for n, b in unbaled(bales)])
        )
        assert_that(arrived, equal_to([(n % 7, n, size) for n, size in sizes.items()]))


def test_a_bale_holds_what_its_items_repeat_once():
    repeated = np.random.default_rng(0).bytes(2000)
    reports = [Report(number, repeated) for number in range(1000)]
    bale = Bale.of(reports)
    assert list(bale) == list(bale) == reports
    assert len(pickle.dumps(bale)) < 50 * len(reports)


def test_gathering_loses_no_report_and_shares_their_parts():
    gather, grid = Gather(Pool), np.random.default_rng(0).bytes(50_000)
    accumulators = []
    for numbers in np.split(np.arange(5000), [0, 2500, 3200, 3900, 4999]):
        accumulator = gather.create_accumulator()
        for number in numbers.tolist():
            accumulator = gather.add_input(accumulator, Report(number, bytes(bytearray(grid))))
        accumulators.append(pickle.loads(pickle.dumps(accumulator)))
    gathered = gather.extract_output(gather.merge_accumulators(accumulators))
    assert len(pickle.dumps(gathered)) < 10 * len(grid)
    for _ in range(2):  # A retried step reads the same element again.
        items = gathered.pool().items
        assert sorted(item.number for item in items) == list(range(5000))
        assert len({id(item.grid) for item in items}) == 1
