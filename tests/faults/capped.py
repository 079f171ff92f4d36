"""Calling a function in another process, under a cap on processor time and memory."""

import contextlib
import importlib
import os
import resource
import traceback
import warnings

import psutil

from tests.support import ROOT
from tests.support.command import CONTEXT

SECONDS, BYTES = 5, 2**29
"""The processor time for one call, and the memory beyond what the process began with."""


class Broke(Exception):
    """The function raised an error, crashed, or went over a cap."""


class Capped:
    def __enter__(self):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_supervise, args=(theirs,))
        with theirs, contextlib.chdir(ROOT):
            self._process.start()
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.join()

    def __call__(self, function, argument):
        self._pipe.send((function, argument))
        if isinstance(found := self._pipe.recv(), Broke):
            raise found
        return found


def _supervise(pipe):
    """A library that has failed may fail on sound files too, so each failure gets a new fork."""
    importlib.import_module("tests.faults.fuzzing")
    warnings.simplefilter("ignore")
    while True:
        if not (child := os.fork()):
            os._exit(_serve(pipe))
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            return
        if status < 0:
            pipe.send(Broke(f"the process ended with {status}"))


def _serve(pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Not the address space, of which each thread's stack and arena reserve much.
    most = psutil.Process().memory_info().data + BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    while True:
        try:
            function, argument = pipe.recv()
        except EOFError:
            return 0
        limit = int(sum(os.times()[:2])) + 1 + SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (limit, resource.RLIM_INFINITY))
        try:
            pipe.send(function(argument))
        except Exception:
            pipe.send(Broke(traceback.format_exc()))
            return 1
