"""Changes to an object that take effect only if it is still the version that was seen.

A version is a generation in GCS, and an ETag in S3 and Azure. None stands for an absent object.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fsspec.asyn import sync

from beam_io.storage import faults
from beam_io.storage.faults import Fault
from beam_io.storage.folder import Folder
from beam_io.values import digest

T = TypeVar("T")
_NOT_IMPLEMENTED = 501


class Conditional:
    """Changes a folder's objects only if they are the expected version.

    This class compares and then changes, which is safe only under the folder's lock.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def version(self, key: str) -> str | None:
        """Returns the object's present version, or None if it is absent."""
        return None if (data := self._folder.get(key)) is None else digest(data)

    def put(self, key: str, data: bytes, version: str | None) -> bool:
        """Writes the object if it is still that version, and says whether it did."""
        if version is None:
            return self._folder.create(key, data)
        return self._overwrite(key, data, version)

    def delete(self, key: str, version: str) -> bool:
        """Deletes the object if it is still that version, and says whether it did.

        For an object that is already gone, the answer may be either.
        """
        if unchanged := self.version(key) == version:
            self._folder.delete(key)
        return unchanged

    def _overwrite(self, key: str, data: bytes, version: str) -> bool:
        if unchanged := self.version(key) == version:
            self._folder.put(key, data)
        return unchanged


class InBucket(Conditional):
    """Has the service compare and change in one step, which is safe however late a request is."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._backend = folder.location.backend
        self._bucket, _, root = folder.location.url.partition("://")[2].partition("/")
        self._root = f"{root.rstrip('/')}/" if root else ""

    def copy(self, source_key: str, key: str, version: str | None) -> str | None:
        """Copies an object over `key` if that is still `version`, and returns the copy's version.

        It returns None if the original is gone, or if `key` is another version.
        """
        raise NotImplementedError

    def deletes_conditionally(self, probe: str) -> bool:
        """Says whether the service heeds a deletion's condition. It may delete `probe` to see."""
        return True

    def _send(self, key: str, request: Callable[[str], T]) -> T | None:
        """Makes a request with the key's name in the bucket, with retries.

        It returns None if the condition fails or the object is missing.
        """
        location = self._folder.location / key

        def once() -> T | None:
            try:
                return request(self._root + key)
            except Exception as error:
                status = faults.status_of(error)
                # gcsfs turns a 412 into FileExistsError, and may wrap that in an error of its own.
                if FileExistsError in (type(error), type(error.__cause__)) or status == 412:
                    return None
                if status == _NOT_IMPLEMENTED:
                    raise Fault.at(location, "unusable", "HTTP 501, not implemented") from None
                raise

        return faults.unless_missing(lambda: faults.with_retries(location, once))


class _GCS(InBucket):
    """Makes requests on the condition that the object's generation matches."""

    def version(self, key: str) -> str | None:
        def get(name: str) -> str:
            found = self._backend.fs.call("GET", "b/{}/o/{}", self._bucket, name, json_out=True)
            return str(found["generation"])

        return self._send(key, get)

    def _overwrite(self, key: str, data: bytes, version: str) -> bool:
        def put(name: str) -> bool:
            path, generation = f"{self._bucket}/{name}", int(version)
            self._backend.fs.pipe_file(
                path, data, consistency="md5", if_generation_match=generation
            )
            return True

        return bool(self._send(key, put))

    def copy(self, source_key: str, key: str, version: str | None) -> str | None:
        def rewrite(name: str) -> str:
            answer: dict[str, Any] = {}
            while not answer.get("done"):
                answer = self._backend.fs.call(
                    "POST",
                    "b/{}/o/{}/rewriteTo/b/{}/o/{}",
                    *(self._bucket, self._root + source_key, self._bucket, name),
                    headers={"Content-Type": "application/json"},
                    json_out=True,
                    ifGenerationMatch=version or "0",
                    rewriteToken=answer.get("rewriteToken"),
                )
            return str(answer["resource"]["generation"])

        return self._send(key, rewrite)

    def delete(self, key: str, version: str) -> bool:
        # Not `generation`, which would also remove the copy that a versioned bucket keeps.
        def delete(name: str) -> bool:
            path = "b/{}/o/{}"
            self._backend.fs.call("DELETE", path, self._bucket, name, ifGenerationMatch=version)
            return True

        return bool(self._send(key, delete))


class _S3(InBucket):
    """Makes requests on the condition that the ETag matches, which not every S3 server heeds."""

    def version(self, key: str) -> str | None:
        found = self._send(key, lambda name: self._call("head_object", name))
        return None if found is None else found["ETag"].strip('"')

    def _overwrite(self, key: str, data: bytes, version: str) -> bool:
        put = self._send(key, lambda n: self._call("put_object", n, Body=data, IfMatch=version))
        return put is not None

    def copy(self, source_key: str, key: str, version: str | None) -> str | None:
        source = {"Bucket": self._bucket, "Key": self._root + source_key}
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        made = self._try_condition("copy_object", key, condition, CopySource=source)
        return None if made is None else made["CopyObjectResult"]["ETag"].strip('"')

    def delete(self, key: str, version: str) -> bool:
        return self._try_condition("delete_object", key, {"IfMatch": version}) is not None

    def deletes_conditionally(self, probe: str) -> bool:
        self.delete(probe, "0" * 32)
        return self.version(probe) is not None

    def _try_condition(
        self, method: str, key: str, condition: dict[str, str], **more: object
    ) -> Any:
        """Makes the request with its condition, or without if the service does not take one."""
        try:
            return self._send(key, lambda name: self._call(method, name, **condition, **more))
        except Fault as fault:
            if fault.kind != "unusable":
                raise
        return self._send(key, lambda name: self._call(method, name, **more))

    def _call(self, method: str, name: str, **request: object) -> Any:
        fs = self._backend.fs
        return fs.call_s3(method, Bucket=self._bucket, Key=name, **fs.req_kw, **request)


class _Azure(InBucket):
    """Uses Azure's own client, since adlfs passes no condition on with a copy or a deletion."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._bucket = self._bucket.partition("@")[0]

    def version(self, key: str) -> str | None:
        found = self._call(key, lambda blob: blob.get_blob_properties())
        return None if found is None else found.etag

    def _overwrite(self, key: str, data: bytes, version: str) -> bool:
        options = {"overwrite": True, "metadata": {"is_directory": "false"}, **self._if(version)}
        return self._call(key, lambda blob: blob.upload_blob(data, **options)) is not None

    def copy(self, source_key: str, key: str, version: str | None) -> str | None:
        async def copy(blob: Any) -> str | None:
            source = self._blob(self._root + source_key).url
            begun = await blob.start_copy_from_url(source, **self._if(version))
            status, etag = begun["copy_status"], begun["etag"]
            while status == "pending":
                await asyncio.sleep(0.2)
                now = await blob.get_blob_properties()
                status, etag = now.copy.status if now.copy.id == begun["copy_id"] else "", now.etag
            return etag if status == "success" else None

        return self._call(key, copy)

    def delete(self, key: str, version: str) -> bool:
        async def delete(blob: Any) -> bool:
            await blob.delete_blob(**self._if(version))
            return True

        return bool(self._call(key, delete))

    @staticmethod
    def _if(version: str | None) -> dict[str, object]:
        """Returns the client's options for the condition that a blob is at `version`, or absent."""
        from azure.core import MatchConditions

        if version is None:
            return {"match_condition": MatchConditions.IfMissing}
        return {"etag": version, "match_condition": MatchConditions.IfNotModified}

    def _blob(self, name: str) -> Any:
        return self._backend.fs.service_client.get_blob_client(self._bucket, name)

    def _call(self, key: str, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """Runs an asynchronous request on a key's blob. It gives None if the condition fails."""

        async def send(name: str) -> Any:
            try:
                return await request(self._blob(name))
            except Exception as error:
                if getattr(error, "error_code", None) == "BlobAlreadyExists":
                    return None
                raise

        return self._send(key, lambda name: sync(self._backend.fs.loop, send, name))


BY_BACKEND = {"GCS": _GCS, "S3": _S3, "Azure": _Azure}
"""The class for each `Backend` whose service takes conditions, by that backend's name."""


def conditional(folder: Folder) -> Conditional:
    """Returns the safest way that the folder's storage has to make conditional changes."""
    # By name, since a job on local files does not import those backends.
    return BY_BACKEND.get(type(folder.location.backend).__name__, Conditional)(folder)
