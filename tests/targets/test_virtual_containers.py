"""A reader who knows only the repository can fetch its virtual chunks."""

import json
import uuid

import fsspec
import icechunk
import pytest

from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import climate, references, services

pytestmark = pytest.mark.slow
REGION = "eu-north-1"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """It refuses a request that is signed for another region."""
    with services.minio(tmp_path_factory.mktemp("minio"), MINIO_SITE_REGION=REGION) as options:
        yield options


def upload(files, minio, public):
    fs = fsspec.filesystem("s3", client_kwargs={"region_name": REGION}, **minio)
    fs.mkdir(bucket := f"b{uuid.uuid4().hex}")
    for file in files:
        fs.pipe_file(f"{bucket}/{file.name}", file.read_bytes())
    if public:
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
        rule["Resource"] = f"arn:aws:s3:::{bucket}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        fs.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    return [f"s3://{bucket}/{file.name}" for file in files]


@pytest.mark.parametrize("cached", [False, True], ids=["direct", "cached"])
@pytest.mark.parametrize("public", [False, True], ids=["private", "public"])
def test_a_chunk_in_a_bucket_can_be_read(tmp_path, minio, public, cached):
    files, target = climate.series(tmp_path / "in"), tmp_path / "tas.icechunk"
    options = {"anon": True, "endpoint_url": minio["endpoint_url"]} if public else minio
    cache = tmp_path / "cache" if cached else None
    references.write(upload(files, minio, public), target, storage_options=options, cache=cache)
    keys = {"access_key_id": minio["key"], "secret_access_key": minio["secret"]}
    storage = icechunk.local_filesystem_storage(str(target))
    found = references.open_repository(storage, None if public else icechunk.s3_credentials(**keys))
    climate.assert_equal(found.load(), climate.joined(files))
    assert verify(Location.of(target), None if public else minio).ok


def test_a_public_bucket_in_gcs_is_verified_without_credentials(tmp_path):
    (file,), target = climate.series(tmp_path / "in", (3,)), tmp_path / "tas.json"
    with services.fake_gcs(tmp_path) as options:
        (fs := fsspec.filesystem("gs", **options)).mkdir("data")
        fs.pipe_file("data/a.nc", file.read_bytes())
        references.write(["gs://data/a.nc"], target, storage_options=options)
        assert verify(Location.of(target)).ok
