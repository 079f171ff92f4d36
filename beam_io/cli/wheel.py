"""A wheel of the running package, for workers that do not have it.

An installed package has no source tree to build from, so the wheel is put together from the
installed files. Its requirements are pinned to the versions here, as elements cross as pickles.
"""

import base64
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

import beam_io

_EXTRAS = ("s3", "azure", "grib", "icechunk", "references")
"""The extras that a worker may need. The image installs the same."""


def build_wheel(folder: Path) -> Path:
    version = importlib.metadata.version("beam-io")
    package = Path(beam_io.__file__).parent
    files = {
        f"beam_io/{p.relative_to(package).as_posix()}": p.read_bytes()
        for p in sorted(package.rglob("*.py"))
    }
    info = f"beam_io-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", "Name: beam-io", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in pinned_requirements()]
    files[f"{info}/METADATA"] = "\n".join([*headers, ""]).encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: beam-io\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    path = folder / f"beam_io-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def pinned_requirements() -> list[str]:
    """The requirements of the package and of its workers' extras, at the installed versions."""
    pins = {}
    for requirement in map(Requirement, importlib.metadata.requires("beam-io") or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in _EXTRAS):
            try:
                version = importlib.metadata.version(requirement.name)
            except importlib.metadata.PackageNotFoundError:
                continue
            extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
            pins[requirement.name] = f"{requirement.name}{extras}=={version}"
    return list(pins.values())


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
