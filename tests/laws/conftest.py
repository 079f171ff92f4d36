from random import Random

import pytest

from tests.support import small_stores


@pytest.fixture(autouse=True)
def either_way(request):
    """The laws hold whether a store is built aside by one worker or written by tasks."""
    with small_stores.by_chance(Random(request.node.name)):
        yield
