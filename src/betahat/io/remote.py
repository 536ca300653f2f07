"""Files at http://, https:// and s3:// URLs. Polars scans Parquet in place; other formats are downloaded."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit
lazy from base64 import b64encode
lazy from tempfile import NamedTemporaryFile
lazy from urllib.request import Request, urlopen

lazy from obstore.store import S3Store

from betahat.errors import BetahatError
from betahat.forks import needs_polars_threads

HEADER_BYTES = 64
"""Enough to identify any format."""
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_MAX_MESSAGE_LENGTH = 200
_USER_INFO = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#:\[]*:(?![0-9]+/)\S*@)")
"""The second alternative is a password with an unescaped /, ? or #."""


class _Response(NamedTuple):
    chunks: Iterable[Any]
    size: int | None
    """The size of the entire file in bytes, if the server reports it."""
    etag: str | None
    is_partial: bool


class RemoteFile:
    """A file at a URL. Its download is a temporary file, which is deleted with this object and is not pickled."""

    def __init__(self, url: str) -> None:
        self.url = url if is_s3_url(url) else quote(url, safe="%/:?#[]@!$&'()*+,;=")
        self._download: IO[bytes] | None = None
        with self._send_request(header_only=True) as response:
            self._etag = response.etag
            self.is_scannable = response.is_partial and not _USER_INFO.search(url)  # Polars sends no password
            if response.is_partial and response.size:
                self.size = response.size
                self.header = b"".join(response.chunks)
                return
            self._download = _save_response(response)
        with Path(self.download_file()).open("rb") as file:
            self.header = file.read(HEADER_BYTES)
            self.size = file.seek(0, os.SEEK_END)

    def download_file(self) -> str:
        """Return the path of the local copy, which each process fetches once."""
        if self._download is None:
            with self._send_request(header_only=False) as response:
                if response.etag != self._etag or response.size not in (None, self.size):
                    raise BetahatError(f"{redact_url(self.url)!r} has changed since it was opened. Read it again.")
                self._download = _save_response(response)
        return self._download.name

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_download": None}

    @contextmanager
    def _send_request(self, header_only: bool) -> Iterator[_Response]:
        request = _open_s3_response if is_s3_url(self.url) else _open_http_response
        with _translate_errors(self.url), request(self.url, header_only) as response:
            yield response


def is_url(path: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path))


def is_s3_url(path: str) -> bool:
    return path.startswith("s3://")


def redact_url(url: str) -> str:
    """Remove the user name, password and query string, any of which may be a credential."""
    url = _USER_INFO.sub("", url, count=1)
    return url if is_s3_url(url) else re.sub(r"(?s)[?#].*", "", url)


def describe_error(error: BaseException) -> str:
    """Return the first line of a library's message, without user names, passwords and query strings."""
    line, _, _ = str(error).strip().partition("\n")
    return re.sub(r"\?\S+", "", _USER_INFO.sub("", line))[:_MAX_MESSAGE_LENGTH]


def check_url(url: str) -> None:
    if not re.match(r"(?i:https?)://|s3://", url):
        raise BetahatError(
            f"{redact_url(url)!r} is not an http://, https:// or s3:// URL. Download it, or pass a Polars LazyFrame."
        )
    if (user_info := _USER_INFO.search(url)) and (is_s3_url(url) or re.search("[/?#]", user_info[0])):
        remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" if is_s3_url(url) else "Percent-encode them"
        raise BetahatError(f"The credentials in the URL of {redact_url(url)!r} cannot be used as written. {remedy}.")


@needs_polars_threads  # obstore's threads do not survive a fork either
def is_s3_object(url: str) -> bool:
    store, key = _open_bucket(url)
    with _translate_errors(url):
        try:
            return bool(key) and not key.endswith("/") and bool(store.head(key))
        except FileNotFoundError:
            return False


@needs_polars_threads
def list_s3_objects(directory: str) -> list[str]:
    """List the URL of each object below `directory`, at any depth."""
    store, key = _open_bucket(directory)
    bucket = directory.removesuffix(key).rstrip("/")
    with _translate_errors(directory):
        return [f"{bucket}/{item['path']}" for item in store.list(key or None).collect()]


def _open_bucket(url: str) -> tuple[Any, str]:
    """Return the store and the object key. Polars has the same client, but does not expose listings or raw bytes."""
    check_url(url)
    bucket, _, key = url.removeprefix("s3://").partition("/")
    with _translate_errors(url):
        # The default timeout covers the entire transfer, which is too short for a large download.
        return S3Store(bucket, client_options={"allow_http": True, "timeout": "1day", "read_timeout": "60s"}), key


@contextmanager
def _open_s3_response(url: str, header_only: bool) -> Iterator[_Response]:
    with closing(_stream_s3_object(url, header_only)) as items:
        yield next(items)._replace(chunks=items)


@needs_polars_threads
def _stream_s3_object(url: str, header_only: bool) -> Generator[Any]:
    """Yield a `_Response` without chunks, and then the chunks."""
    store, key = _open_bucket(url)
    with _translate_errors(url):
        metadata = store.head(key)
        is_partial = header_only and metadata["size"] > HEADER_BYTES
        yield _Response((), metadata["size"], metadata["e_tag"], is_partial)
        result = store.get(key, options={"range": (0, HEADER_BYTES)} if is_partial else None)
        yield from map(bytes, result.stream(_CHUNK_BYTES))


@contextmanager
def _open_http_response(url: str, header_only: bool) -> Iterator[_Response]:
    request = Request(_USER_INFO.sub("", url, count=1), headers={"User-Agent": "betahat"})
    if (components := urlsplit(url)).username is not None:
        token = b64encode(unquote(f"{components.username}:{components.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    if header_only:
        request.add_header("Range", f"bytes=0-{HEADER_BYTES - 1}")
    with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        is_partial = response.status == 206
        size_header = response.headers.get("Content-Range" if is_partial else "Content-Length", "")
        _, _, size = size_header.rpartition("/")
        if not is_partial or size.isdecimal():
            chunks = iter(partial(response.read, _CHUNK_BYTES), b"")
            yield _Response(chunks, int(size) if size.isdecimal() else None, response.headers["ETag"], is_partial)
            return
    if not header_only:
        raise OSError("the server sent only part of the file")
    with _open_http_response(url, header_only=False) as full_response:  # the range response had no total size
        yield full_response


def _save_response(response: _Response) -> IO[bytes]:
    file = NamedTemporaryFile(prefix="betahat-", delete_on_close=False)  # noqa: SIM115
    with closing(file):  # which keeps the file until the object is collected
        file.writelines(response.chunks)
        if response.size not in (None, file.tell()):
            raise OSError(f"received {file.tell():,} of {response.size:,} bytes")
    return file


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """The cause is not chained, because a traceback would show its unredacted URL."""
    try:
        yield
    except BetahatError:
        raise
    except Exception as error:  # the clients' errors have no common base class
        settings = "the AWS_* environment variables" if is_s3_url(url) else "the connection"
        message = f"Cannot fetch {redact_url(url)!r} ({describe_error(error)}). Check the URL and {settings}."
        raise BetahatError(message) from None
