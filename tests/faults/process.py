"""What each of the campaign's processes runs."""

import contextlib
import functools
import gc
import logging
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path

import tests.conftest  # noqa: F401  It keeps the libraries from reaching outside hosts.
from tests.faults import catalogues, schedule
from tests.faults.site import Site


@functools.cache
def _site():
    logging.disable()
    stack = contextlib.ExitStack()
    Finalize(None, stack.close, exitpriority=1)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-"))
    site = stack.enter_context(Site(Path(folder).resolve()))
    gc.freeze()  # Or each collection would walk all that the libraries have imported.
    return site


def play(seed, show=lambda line: None):
    return schedule.play(_site(), seed, show)


def play_with_stores(seed):
    return catalogues.play(_site(), seed)
