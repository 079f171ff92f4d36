"""Files that are bad for a while, and jobs that meet them."""

import contextlib
import json

import beam_io
from beam_io.transforms.steps import Step
from tests.support import serial

TRANSFORMS = {
    "netcdf": (beam_io.OpenNetCDF, beam_io.WriteToZarr),
    "h5ad": (beam_io.OpenH5AD, beam_io.WriteToAnnDataZarr),
}
WAYS = {
    "missing": None,
    "truncated": lambda data: data[: len(data) // 3],
    "empty": lambda data: b"",
    "junk": lambda data: b"junk" * 50,
}


@contextlib.contextmanager
def spoiled(ways):
    """Spoils each path in its way, and repairs them all at the end."""
    sound = {path: path.read_bytes() for path in ways}
    for path, way in ways.items():
        path.unlink() if way == "missing" else path.write_bytes(WAYS[way](sound[path]))
    yield
    for path, data in sound.items():
        path.write_bytes(data)


def user_step(function=lambda value: value):
    """Stands for `beam.MapTuple`."""
    return "User" >> Step(lambda element: [(element[0], function(element[1]))])


def start(kind, sources, target, max_skipped=0, steps=(), opening=None, pipeline=None, **options):
    """Plans one pipeline from the opener to the writer."""
    opener, writer = TRANSFORMS[kind]
    urls = [source if isinstance(source, tuple) else str(source) for source in sources]
    elements = (pipeline or serial.Pipeline()).create(urls)
    for step in (opener(max_skipped=max_skipped, **opening or {}), *steps):
        elements |= step
    return serial.Run(elements, writer(target, **options))


def convert(*args, **options):
    return start(*args, **options).finish()


def names(skipped):
    return [file.name for file in skipped]


def waiting(target):
    """The names that the manifest of a plain store lists as skipped."""
    (manifest,) = target.rglob("beam_io_manifest.json")
    return [file["name"] for file in json.loads(manifest.read_text())["skipped"]]
