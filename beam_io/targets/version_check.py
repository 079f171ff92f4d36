"""Checks the versions of zarr and xarray, of which the writers need newer ones than the openers."""

from importlib.metadata import version

from packaging.version import Version

from beam_io.errors import InvalidArgument

OLDEST = {"zarr": "3.1", "xarray": "2025.6.0"}
"""The oldest versions that work. An earlier xarray cannot open a Zarr 3 store under zarr 3.1."""


def check_stack(what: str) -> None:
    """Raises if a library is too old. `what` names the feature that needs it."""
    old = {
        name: found
        for name, oldest in OLDEST.items()
        if Version(Version(found := version(name)).base_version) < Version(oldest)
    }
    if old:
        needs = (f"{name} {OLDEST[name]} or newer ({old[name]} is installed)" for name in old)
        pins = (f'"{name}>={OLDEST[name]}"' for name in old)
        raise InvalidArgument(
            f"{what} needs {' and '.join(needs)}.\nRun: pip install {' '.join(pins)}. Zarr 3 "
            "writes zarr_format=2 as well. The openers and CheckStorage work as they are."
        )
