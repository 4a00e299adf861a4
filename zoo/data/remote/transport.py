"""Requests to fsspec URLs (HTTP, S3, the Hub and others), with retries. No message contains a URL's credentials."""

import errno
import hashlib
import logging
import random
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import fsspec
from fsspec.asyn import sync

from zoo.utils import retries
from zoo.utils.errors import ZooError
from zoo.utils.redaction import redact_urls

RETRY_DELAYS = (0.25, 0.5, 1, 2, 4, 8, 16)
_TIMEOUT_SECONDS = 60
_VERSION_KEY = re.compile(r"etag|mtime|last.?modified|updated|generation|blob_id|xet_hash", re.IGNORECASE)
_ACCESS_ERRORS = (FileNotFoundError, PermissionError)
_PERMANENT_ERRORS = (ImportError, ValueError, TypeError, NotImplementedError)
_ACCESS_STATUSES = (400, 401, 403, 404, 410)
_jitter = random.SystemRandom()  # Independent of the seeded global generator, and different in each forked worker.


class InaccessibleFile(ZooError):
    """Raised for a file that does not exist or that the credentials do not cover. Stores report the two alike."""


class FileInfo(NamedTuple):
    """What a store reports about a file.

    Attributes:
        size: The size in bytes, if it is reported.
        version: The ETag, modification time and similar fields, which change with the content. It may be empty.
        sha256: The hexadecimal digest of the content, which only the Hub reports.
    """

    size: int | None
    version: list[str]
    sha256: str | None


def _has_no_credentials(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    return redact_urls(text) == text


logging.getLogger("fsspec.http").addFilter(_has_no_credentials)  # It logs the URL of each request and retry.


def is_url(location: str) -> bool:
    """Return whether `location` has a URL scheme."""
    return "://" in location


def get_public_url(url: str) -> str:
    """Return `url` without its credentials and query. It identifies the file, however the URL was signed."""
    return redact_urls(url.partition("?")[0])


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _open_file_system(url: str, **http_options: Any) -> tuple[Any, str]:
    if not _is_http(url):
        return fsspec.url_to_fs(url)
    from aiohttp import ClientTimeout  # Deferred because it takes long to import.

    # By default aiohttp limits a whole download to 5 minutes, and it re-encodes the query, which breaks a signature.
    timeout = ClientTimeout(total=None, sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    return fsspec.url_to_fs(quote(url, "%/:?#[]@!$&'()*+,;="), encoded=True, timeout=timeout, **http_options)


def clear_listings(url: str) -> None:
    """Discard the directory listings that fsspec has cached for the scheme of `url`, so that changes are seen."""
    with suppress(ImportError, ValueError):  # The first request reports an unknown scheme or a missing package.
        fsspec.get_filesystem_class(url.partition("://")[0]).clear_instance_cache()


def _is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _is_transient(error: Exception) -> bool:
    if _is_disk_full(error) or isinstance(error, _ACCESS_ERRORS) or "Credential" in type(error).__name__:
        return False
    status = retries.get_response(error)[0]
    return status >= 500 or status in (408, 425, 429) if status else not isinstance(error, _PERMANENT_ERRORS)


def _format_error(url: str, error: Exception) -> str:
    status = retries.get_response(error)[0]
    reason = f"HTTP status {status}" if status else f"{type(error).__name__}, {redact_urls(str(error))}"
    return f"Cannot fetch {get_public_url(url)}: {reason.rstrip('., ')}."


def _translate_error(url: str, error: Exception) -> ZooError:
    """Return the `ZooError` for the final `error` of a request to `url`."""
    message = _format_error(url, error)
    if retries.get_response(error)[0] in _ACCESS_STATUSES or isinstance(error, _ACCESS_ERRORS):
        return InaccessibleFile(f"{message} Check the URL and the credentials. A signed URL may have expired.")
    if "Credential" in type(error).__name__:
        return ZooError(f"{message} Set the credentials, or FSSPEC_S3_ANON=true for a public bucket.")
    if not _is_transient(error):
        return ZooError(message)
    if (delay := retries.get_requested_delay(error)) > retries.MAX_DELAY_SECONDS:
        return ZooError(f"{message} The server asks to wait {delay:.0f} s. Try again then.")
    return ZooError(f"{message} All {len(RETRY_DELAYS) + 1} attempts failed. Try again later, with --resume.")


def _request_with_retries[T](url: str, request: Callable[[Any, str], T], **http_options: Any) -> T:
    """Return `request(file_system, path)` for `url`.

    The final failure raises `ZooError`, without the client's exception as its cause, since that contains the URL.
    Only a full disk raises `OSError`.
    """
    delays = (delay * _jitter.uniform(1, 1.5) for delay in RETRY_DELAYS)
    try:
        return retries.call_with_retries(
            lambda: request(*_open_file_system(url, **http_options)), delays, _is_transient, partial(_format_error, url)
        )
    except Exception as error:  # Each storage client raises its own exception types.
        if _is_disk_full(error):
            raise
        raise _translate_error(url, error) from None


def glob_urls(pattern: str) -> list[str]:
    """Return the sorted URLs that match the glob `pattern`. Each has the query of an HTTP `pattern`."""
    if not _is_http(pattern):
        paths = _request_with_retries(pattern, lambda fs, path: fs.glob(path))
        return sorted(path if is_url(path) else f"{pattern.partition('://')[0]}://{path}" for path in paths)
    base, separator, query = pattern.partition("?")
    urls = _request_with_retries(base, lambda fs, path: fs.glob(path, on_error="raise"), params=query or None)
    return sorted({url if "?" in url else url + separator + query for url in urls})


async def _request_http_info(fs: Any, url: str) -> dict[str, Any]:
    """Return the size and headers of `url`. After any failure of HEAD, fsspec's `info` requests the whole file."""
    session, headers = await fs.set_session(), {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    response = await session.head(fs.encode_url(url), **fs.kwargs | {"headers": headers, "allow_redirects": True})
    if response.status in (400, 401, 403, 405, 501):  # A presigned URL is valid only for GET.
        response.release()
        response = await session.get(fs.encode_url(url), **fs.kwargs | {"headers": headers | {"Range": "bytes=0-0"}})
    async with response:
        response.raise_for_status()
        size = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "").split("/")[-1]
        is_exact = size.isdecimal() and response.headers.get("Content-Encoding", "identity") == "identity"
        return {**response.headers, "size": int(size) if is_exact and size != "0" else None}


def fetch_info(url: str) -> FileInfo:
    """Return the metadata of the file at `url`, without downloading it."""

    def request_info(fs: Any, path: str) -> dict[str, Any]:
        return sync(fs.loop, _request_http_info, fs, path) if _is_http(url) else fs.info(path)

    info = _request_with_retries(url, request_info)
    if info.get("type") == "directory":  # What s3fs reports for a key that its cached listing lacks.
        raise InaccessibleFile(f"There is no file at {get_public_url(url)}.")
    fields = {key.lower(): str(value) for key, value in info.items() if value and _VERSION_KEY.fullmatch(key)}
    # An ETag suffices, and replicas of a server may disagree about the time.
    version = [fields["etag"]] if "etag" in fields else sorted(fields.values())
    return FileInfo(info.get("size"), version, getattr(info.get("lfs"), "sha256", None))


def download_file(url: str, path: Path, info: FileInfo) -> str:
    """Download `url` to `path`, retrying if the content contradicts `info`. Return its hexadecimal SHA-256."""

    def request_file(fs: Any, remote_path: str) -> str:
        fs.get_file(remote_path, str(path))
        if info.size not in (None, size := path.stat().st_size):
            raise EOFError(f"received {size:,} bytes instead of {info.size:,}, so the file is truncated or has changed")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if info.sha256 not in (None, digest):
            raise OSError("its SHA-256 digest differs from the listed one, so the file is corrupt or has changed")
        return digest

    return _request_with_retries(url, request_file)
