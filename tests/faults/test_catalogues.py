"""A slice of the fault campaign for jobs that write several stores."""

import pytest

from tests.faults import catalogues
from tests.faults.site import Site


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_fault_leaves_each_of_several_stores_whole_or_unopened(tmp_path):
    struck = set()
    with Site(tmp_path.resolve()) as site:
        for seed in range(16):
            kinds, failure = catalogues.play(site, seed)
            assert not failure, f"seed {seed}\n{failure}"
            struck |= kinds
    assert struck >= {"kill", "killed worker", "failed write", "duplicated tasks"}
