"""Nearly every test's store is small enough for one worker to build it aside.

So that they still cover claims, tasks and receipts, `conftest.py` makes no store count as small for
the writers and commands that tests start. A test asks for the other way here.
"""

import contextlib
from unittest import mock

from beam_io.engine import small_stores
from beam_io.limits import LIMITS, Limits


def allowed(allow=True):
    return LIMITS.using(small_store_bytes=Limits().small_store_bytes if allow else 0)


@contextlib.contextmanager
def by_chance(random):
    """Has about half of the small stores written like large ones."""
    real = small_stores.may_be_small

    def either(*args):
        return random.random() < 0.5 and real(*args)

    with allowed(), mock.patch.object(small_stores, "may_be_small", either):
        yield
