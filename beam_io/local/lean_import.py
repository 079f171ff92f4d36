"""Imports Beam without its connectors to cloud services and databases.

beam_io reaches storage through fsspec, so its own steps use none of them. Beam imports each one
whose client library is installed, which takes longer than the rest of Beam does.
"""

import importlib
import sys
from types import ModuleType

OPTIONAL = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.azure.blobstoragefilesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.hadoopfilesystem",
    "apitools",
    "google.cloud.dataflow",
)
"""Beam does without these if they are not installed."""
RE_EXPORTED = ("apache_beam.io.mongodbio", "apache_beam.io.parquetio")
"""Beam insists on these, though it only passes their names on."""


def import_beam() -> None:
    """Imports Beam, for a process that runs no user's code and submits to no other runner.

    The modules that were left out can be imported later, but `apache_beam.io` lacks their names.
    """
    stand_ins = dict.fromkeys(OPTIONAL) | {name: ModuleType(name) for name in RE_EXPORTED}
    absent = stand_ins.keys() - sys.modules.keys()
    sys.modules.update({name: stand_ins[name] for name in absent})  # type: ignore[misc]
    try:
        importlib.import_module("apache_beam")
    finally:
        for name in absent:
            del sys.modules[name]
