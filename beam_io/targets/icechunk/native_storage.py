"""Configures Icechunk's own storage layer to use the same endpoint and credentials as fsspec."""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import icechunk
from fsspec.asyn import sync

from beam_io.errors import InvalidArgument
from beam_io.storage import faults
from beam_io.storage.backend import ClientSettings, timeout
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.storage.secrets import scrub

_LEASE = datetime.timedelta(minutes=2)
"""How long Icechunk uses S3's credentials before it asks again. botocore renews them earlier."""
_GCS_LEASE = datetime.timedelta(seconds=290)
"""Icechunk asks again once a token has under 180 s left, and gcsfs gives none with under 300 s."""
_KINDS: dict[faults.Kind, str] = {
    "forbidden": r"AccessDenied|Forbidden|Unauthorized|Permission denied|AccessKeyId|Signature",
    "missing": r"object not found|NoSuchKey|No such file|Object at location .* not found",
    "unavailable": r"dispatch failure|time[d ]*out|[Cc]onnection|SlowDown|Unavailable|InternalErr",
}

if "ICECHUNK_LOG" not in os.environ:
    # It warns of concurrent commits in every local folder. Ours take a lock.
    icechunk.set_logs_filter("error")


def open_storage(location: Location) -> icechunk.Storage:
    """Returns Icechunk's storage for a location.

    It refuses versions of icechunk that cannot work.
    """
    if icechunk.__version__.startswith(("2.0.", "2.1.", "2.2.")):
        raise InvalidArgument(
            f"icechunk {icechunk.__version__} cannot be used for {location.name}, since its forks "
            'look like the commits of other jobs.\nRun: pip install "icechunk>=2.3"'
        )
    if not location.remote:
        return icechunk.local_filesystem_storage(location.url)
    bucket, _, prefix = location.url.partition("://")[2].partition("/")
    in_bucket = _s3 if location.url.startswith("s3") else _gcs
    return faults.with_retries(location, lambda: in_bucket(location, bucket, prefix))


def settings(
    location: Location, manifests: icechunk.ManifestConfig | None = None
) -> icechunk.RepositoryConfig | None:
    """Returns the settings for opening a repository, which are not saved in it.

    They limit the retries, since Icechunk's own ten tries would take minutes to give up.
    """
    if not location.remote:
        return None if manifests is None else icechunk.RepositoryConfig(manifest=manifests)
    retries = icechunk.StorageRetriesSettings(faults.attempts(), 400, 30_000)
    storage = icechunk.StorageSettings(retries=retries)
    return icechunk.RepositoryConfig(storage=storage, manifest=manifests)


def s3_settings(settings: ClientSettings | ReferencedFile) -> dict[str, Any]:
    """Returns Icechunk's options for an S3 bucket.

    They name its region, since Icechunk does not follow a redirect there as botocore does.
    """
    return {
        "region": settings.region or "us-east-1",
        "endpoint_url": settings.endpoint or None,
        "allow_http": settings.endpoint.startswith("http://"),
        "force_path_style": bool(settings.endpoint),
        "anonymous": settings.anonymous,
        "requester_pays": settings.requester_pays,
        "network_stream_timeout_seconds": max(round(timeout()), 1),
    }


def _s3(location: Location, bucket: str, prefix: str) -> icechunk.Storage:
    settings = location.backend.client_settings()
    credentials = functools.partial(_s3_credentials, location)
    return icechunk.s3_storage(
        bucket=bucket,
        prefix=prefix,
        get_credentials=None if settings.anonymous else credentials,
        scatter_initial_credentials=not settings.anonymous,
        **s3_settings(settings),
    )


def bucket_access(location: Location) -> icechunk.AnyS3Credential | icechunk.AnyGcsCredential:
    """Returns the credentials with which Icechunk reads virtual chunks in that bucket."""
    if not location.url.startswith("s3"):
        if location.backend.client_settings().anonymous:
            return icechunk.gcs_credentials(anonymous=True)
        token = functools.partial(_gcs_credentials, location)
        return icechunk.gcs_refreshable_credentials(token, scatter_initial_credentials=True)
    if location.backend.fs.anon:
        return icechunk.s3_anonymous_credentials()
    fresh = functools.partial(_s3_credentials, location)
    return icechunk.s3_refreshable_credentials(fresh, scatter_initial_credentials=True)


def _s3_credentials(location: Location) -> icechunk.S3StaticCredentials:
    """Returns the keys that s3fs uses now, with a time after which Icechunk asks again."""
    fs = location.backend.fs
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    own = zip(names, (fs.key, fs.secret, fs.token), strict=True)
    key, secret, token = (fs.client_kwargs.get(name) or value for name, value in own)
    if key is None:
        fs.connect()
        if (found := sync(fs.loop, fs.session.get_credentials)) is None:
            raise Fault.at(location, "forbidden", "Unable to locate credentials")
        key, secret, token = sync(fs.loop, found.get_frozen_credentials)[:3]
    return icechunk.S3StaticCredentials(key, secret, token, _after(_LEASE))


def _gcs(location: Location, bucket: str, prefix: str) -> icechunk.Storage:
    fs = location.backend.fs
    if not fs.on_google:
        raise InvalidArgument(
            f"Icechunk cannot reach {location.name} at another endpoint than Google's.\n"
            "Use a local folder or an S3 server such as MinIO, or write plain Zarr."
        )
    if fs.credentials.credentials is None:
        return icechunk.gcs_storage(bucket=bucket, prefix=prefix, anonymous=True)
    token = functools.partial(_gcs_credentials, location)
    return icechunk.gcs_storage(
        bucket=bucket, prefix=prefix, get_credentials=token, scatter_initial_credentials=True
    )


def _gcs_credentials(location: Location) -> icechunk.GcsBearerCredential:
    """Returns the token that gcsfs uses now, with a time after which Icechunk asks again."""
    headers: dict[str, str] = {}
    location.backend.fs.credentials.apply(headers)
    bearer = headers["authorization"].removeprefix("Bearer ")
    return icechunk.GcsBearerCredential(bearer, expires_after=_after(_GCS_LEASE))


def _after(lease: datetime.timedelta) -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC) + lease


@contextlib.contextmanager
def explained(location: Location) -> Iterator[None]:
    """Turns Icechunk's errors into a `Fault` that holds no secret.

    The kind is told from the message, since icechunk 1 has one class for all errors.
    """
    try:
        yield
        return
    except icechunk.IcechunkError as error:
        text = str(error)
    # Between the error and its causes lies a trace of Rust calls and their arguments.
    head, _, trace = text.partition("context:")
    causes = re.findall(r"^\s*(?:[|`]->|[├╰]─▶) (.*)", trace, re.MULTILINE)
    said = " ".join(re.sub(r"^\s*[x×|│] ", "", head, flags=re.MULTILINE).split())  # noqa: RUF001
    said = ": ".join([said, *(cause for cause in causes if cause not in said)])
    kinds = [kind for kind, signs in _KINDS.items() if re.search(signs, said)]
    kind: faults.Kind = kinds[0] if kinds else "unusable"
    raise Fault.at(location, kind, scrub(said, location.full_url, location.options)[:300]) from None
