"""The store for S3, and for the services that speak its protocol."""

import asyncio
import contextlib
import io
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import fsspec
from fsspec.asyn import sync

from shardmill.errors import ShardmillError, missing_extra
from shardmill.storage.files import check_encoding, strong_etag
from shardmill.storage.stores import retries
from shardmill.storage.stores.object_store import Exists, Info, NotFound, ObjectStore, reason_of
from shardmill.storage.stores.retries import StatusError, TransientError, is_transient
from shardmill.storage.threads import REQUESTS_AT_ONCE
from shardmill.urls import without_secrets

PART_BYTES = 32 << 20  # all parts but the last have this size, as Cloudflare's R2 requires
_COPYING_PATIENCE = 15  # a copy's timeout, in usual timeouts: enough for 2 GiB at 7 MB/s
# These error codes are worth a retry, whatever their HTTP status.
_TRANSIENT_CODES = (
    "BadDigest", "ConditionalRequestConflict", "IncompleteBody", "InternalError",
    "OperationAborted", "RequestTimeout", "SlowDown", "XAmzContentSHA256Mismatch",
)  # fmt: skip


class S3Store(ObjectStore):
    @contextlib.contextmanager
    def create(self, address: str, drafts: str | None) -> Iterator[BinaryIO]:
        upload = _Upload(self, address)
        try:
            yield cast(BinaryIO, upload)
            upload.publish()
        except BaseException:
            if upload.id:  # try only once: a lifecycle rule of the bucket can clean up later
                with contextlib.suppress(ShardmillError):
                    self._attempt(address, upload.abort)
            raise

    def connect(self, address: str, is_copying: bool = False) -> tuple[Any, str]:
        settings = {
            "max_pool_connections": REQUESTS_AT_ONCE,
            "retries": {"total_max_attempts": 1},  # RemoteStore does the retrying
            # rclone sends the whole object's checksum with a range, which would fail every read.
            "response_checksum_validation": "when_required",
            "connect_timeout": retries.SILENT_SECONDS,
            "read_timeout": retries.SILENT_SECONDS * (_COPYING_PATIENCE if is_copying else 1),
        }
        # Passing config_kwargs replaces the user's own, so merge theirs in.
        settings |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        shown = without_secrets(address)
        try:
            fs, path = fsspec.url_to_fs(address, use_listings_cache=False, config_kwargs=settings)
        except ImportError:
            raise missing_extra(shown, "s3") from None
        except Exception as error:
            raise self._as_our_error(error, shown) from None
        fs.retries = 1
        return fs, path

    def _as_our_error(self, error: Exception, shown: str) -> ShardmillError:
        from botocore import exceptions

        status, code, headers = _reply_behind(error)
        if is_transient(status) or code in _TRANSIENT_CODES:
            return StatusError(status, headers)
        if status == 412:  # s3fs detects this only by a <Condition>, which SeaweedFS omits
            return Exists(f"{shown} exists")
        if status and not isinstance(error, FileNotFoundError | PermissionError):
            return ShardmillError(f"{shown}: the store answers HTTP {status} ({reason_of(error)})")
        if isinstance(error, exceptions.NoCredentialsError):
            return ShardmillError(
                f"{shown}: no credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY; for a public bucket, set FSSPEC_S3_ANON=true"
            )
        if isinstance(error, exceptions.ParamValidationError):  # its text quotes the address
            return ShardmillError(f"{shown} is not a valid address. Write it as s3://bucket/key")
        if isinstance(error, TimeoutError | exceptions.ReadTimeoutError):
            return TransientError("the server is silent")
        return super()._as_our_error(error, shown)

    def _get(self, fs: Any, path: str, start: int, stop: int | None) -> tuple[bytes, Info]:
        """Take the size and version from the reply itself, which spares a request."""

        async def get(wanted: dict[str, str]) -> tuple[bytes, Info]:
            reply = await fs._call_s3(
                "get_object", **_object_fields(fs, path), **wanted, **fs.req_kw
            )
            with contextlib.closing(reply["Body"]) as body:
                return await body.read(), reply

        is_whole = start == 0 and stop is None
        last = "" if stop is None else stop - 1
        try:
            data, reply = sync(fs.loop, get, {} if is_whole else {"Range": f"bytes={start}-{last}"})
        except OSError as error:
            if _reply_behind(error)[0] != 416:  # 416 means that the range begins past the end
                raise
            return b"", fs.info(path)
        check_encoding(f"s3://{path}", reply.get("ContentEncoding", ""))
        if "ContentRange" not in reply:  # it is the whole object
            return data[start:stop], reply | {"size": len(data)}
        total = reply["ContentRange"].rpartition("/")[2]
        return data, reply | {"size": int(total) if total.isdigit() else fs.info(path)["size"]}

    def _put_new(self, fs: Any, path: str, data: bytes) -> None:
        try:
            _send(fs, path, "put_object", data, IfNoneMatch="*")
        except OSError as error:
            status, code, _ = _reply_behind(error)
            if status != 501 and code != "NotImplemented":
                raise
            _send(fs, path, "put_object", data)  # the store has no conditional PUT

    def _version(self, info: Info) -> str:
        if etag := strong_etag(info.get("ETag") or ""):
            return etag
        modified = info.get("LastModified")  # only listings have milliseconds, so drop them
        return str(modified.replace(microsecond=0)) if modified else ""


class _Upload(io.RawIOBase):
    """An object that is being uploaded. It buffers one part, so that a failed part is resent."""

    def __init__(self, store: S3Store, address: str) -> None:
        self._store, self._address = store, address
        self._buffer, self._size = io.BytesIO(), 0
        self._parts: list[dict[str, Any]] = []
        self.id: str | None = None  # of the multipart upload, once there is one

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        count = rest.nbytes
        self._size += count
        while rest.nbytes:
            if self._buffer.tell() == PART_BYTES:
                self._send_part()
            rest = rest.cast("B")
            written = self._buffer.write(rest[: PART_BYTES - self._buffer.tell()])
            rest = rest[written:]
        return count

    def publish(self) -> None:
        """Send what is left, and make the object appear."""
        if self.id is None:
            self._call("put_object", self._buffer.getvalue())
            return
        self._send_part()
        whole = {"UploadId": self.id, "MultipartUpload": {"Parts": self._parts}}
        attempts = 0

        def complete(_: Any, path: str) -> None:
            nonlocal attempts
            attempts += 1
            fs, _ = self._store.connect(self._address, is_copying=True)
            _send(fs, path, "complete_multipart_upload", None, **whole)

        try:
            self._store.call(self._address, complete)
        except NotFound:
            # An earlier attempt may have ended the upload, with only its reply lost.
            found = self._store.describe(self._address)
            if attempts == 1 or found is None or found.size != self._size:
                raise

    def abort(self, fs: Any, path: str) -> None:
        _send(fs, path, "abort_multipart_upload", None, UploadId=self.id)

    def _send_part(self) -> None:
        self.id = self.id or self._call("create_multipart_upload", None)["UploadId"]
        part = {"PartNumber": len(self._parts) + 1}
        reply = self._call("upload_part", self._buffer.getvalue(), UploadId=self.id, **part)
        receipt = {key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}
        self._parts.append(part | receipt)
        self._buffer = io.BytesIO()

    def _call(self, method: str, body: bytes | None, **fields: Any) -> Any:
        return self._store.call(
            self._address, lambda fs, path: _send(fs, path, method, body, **fields)
        )


class _Body(io.BytesIO):
    """A request's body that records each read, so that a stalled upload can be noticed."""

    was_read = False

    def read(self, size: int | None = -1) -> bytes:
        self.was_read = True
        return super().read(size)


def _send(fs: Any, path: str, method: str, data: bytes | None, **fields: Any) -> Any:
    """Make a request about an object. The S3 client has no timeout for sending, so add one."""
    fields |= _object_fields(fs, path)
    if data is None:
        return fs.call_s3(method, **fields)

    async def watched(body: _Body) -> Any:
        request = asyncio.ensure_future(fs._call_s3(method, Body=body, **fields))
        idle_polls = 0
        while True:
            done, _ = await asyncio.wait([request], timeout=retries.SILENT_SECONDS / 10)
            if done:
                return request.result()
            idle_polls = 0 if body.was_read else idle_polls + 1
            body.was_read = False
            if idle_polls == 10:
                request.cancel()
                raise TimeoutError

    with _Body(data) as body:  # closing frees the bytes, which reference cycles would keep
        return sync(fs.loop, watched, body)


def _object_fields(fs: Any, path: str) -> dict[str, str]:
    bucket, key, version = fs.split_path(path)
    return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


def _reply_behind(error: Exception) -> tuple[int, str, dict[str, str]]:
    """Return the status, the code and the headers of the reply behind an error of s3fs."""
    for link in (error, error.__cause__, error.__context__):
        if isinstance(reply := getattr(link, "response", None), dict):
            about = reply.get("ResponseMetadata", {})
            code = reply.get("Error", {}).get("Code", "")
            return about.get("HTTPStatusCode", 0), code, about.get("HTTPHeaders", {})
    return 0, "", {}
