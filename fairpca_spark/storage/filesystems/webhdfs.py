"""A client for HDFS's REST API.

No library serves: pyarrow's HDFS needs libhdfs and a JVM in each Python worker, and executors have no HTTP package.
"""

import errno
import getpass
import io
import json
import os
import posixpath
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from fairpca_spark.core.errors import ConflictError
from fairpca_spark.spark.failures import UnavailableError, UnreachableError

_CONNECT_TIMEOUT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 600
_ERRNO_BY_EXCEPTION = {
    "FileNotFoundException": errno.ENOENT,
    **dict.fromkeys(("AccessControlException", "AuthorizationException", "SecurityException"), errno.EACCES),
}


@dataclass
class WebHdfs:
    name_nodes: list[str]
    """Their URLs. One that is down or on standby is moved to the end."""
    identity: dict[str, str] = field(repr=False)
    file_mode: str
    """The mode of a new file under the client's umask, which the server does not know."""

    @classmethod
    def from_prefix(cls, prefix: str) -> "WebHdfs":
        """`prefix` is `webhdfs://HOST:PORT` or `swebhdfs://HOST:PORT`. The user is that of Hadoop's own client."""
        scheme, _, address = prefix.partition("://")
        user = os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        return cls([f"{'https' if scheme == 'swebhdfs' else 'http'}://{address}"], {"user.name": user}, "600")

    def download_directory(self, directory: str, target: Path) -> None:
        for entry in json.loads(self._call_name_node("GET", directory, "LISTSTATUS"))["FileStatuses"]["FileStatus"]:
            name = posixpath.basename(entry["pathSuffix"])
            if entry["type"] == "DIRECTORY":
                (target / name).mkdir()
                self.download_directory(f"{directory}/{name}", target / name)
            else:
                (target / name).write_bytes(self.read_range(f"{directory}/{name}", 0, entry["length"]))

    def get_status(self, path: str) -> dict[str, Any]:
        return dict(json.loads(self._call_name_node("GET", path, "GETFILESTATUS"))["FileStatus"])

    def open_reader(self, path: str) -> io.RawIOBase:
        status = self.get_status(path)
        if status.get("encBit"):  # A zone may start below the table's root.
            raise UnreachableError(
                "it is in an HDFS encryption zone, which WebHDFS decrypts on the server. "
                "Only Spark reads it: use --output, with --reader auto."
            )
        return _Reader(self, path, status["length"])

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with _send_request(
            "GET", self._call_name_node("GET", path, "OPEN", offset=start, length=length).decode()
        ) as response:
            return _read_body(response)

    @contextmanager
    def open_output_stream(self, path: str, **options: object) -> Iterator["_Upload"]:
        """The parent directory must exist, so that a deleted one is not recreated."""
        options = options or {"permission": self.file_mode, "unmaskedpermission": "666"}
        url = self._call_name_node("PUT", path, "CREATE", overwrite="false", createparent="false", **options).decode()
        with closing(_open_connection(url)) as connection:
            upload = _Upload(connection, url)
            yield upload
            upload.finish_request()
        if self.get_status(path)["length"] != upload.length:
            raise OSError(errno.EIO, "HDFS stored a different number of bytes than it was sent", path)

    def delete_file(self, path: str) -> None:
        self._call_name_node("DELETE", path, "DELETE")

    def move(self, source: str, target: str) -> None:
        self._call_name_node("PUT", source, "RENAME", destination=target, renameoptions="OVERWRITE")

    def _call_name_node(self, method: str, path: str, operation: str, **parameters: object) -> bytes:
        """Return the active NameNode's response, or the URL of the DataNode to which it redirects."""
        query = urlencode({"op": operation, **self.identity, **parameters}, quote_via=quote)
        for name_node in list(self.name_nodes):
            try:
                with _send_request(method, f"{name_node}/webhdfs/v1{quote(path)}?{query}") as response:
                    if response.status == HTTPStatus.TEMPORARY_REDIRECT:
                        return response.headers["Location"].encode()
                    return _read_body(response)
            except UnreachableError as error:
                failure = error
                self.name_nodes = [*(other for other in self.name_nodes if other != name_node), name_node]
        raise failure


def _open_connection(url: str) -> HTTPConnection:
    parts = urlsplit(url)
    connection = (
        HTTPSConnection(parts.netloc, timeout=_CONNECT_TIMEOUT_SECONDS, context=ssl.create_default_context())
        if parts.scheme == "https"
        else HTTPConnection(parts.netloc, timeout=_CONNECT_TIMEOUT_SECONDS)
    )
    with _translate_connection_errors(url):
        connection.connect()
    connection.sock.settimeout(_READ_TIMEOUT_SECONDS)
    return connection


@contextmanager
def _translate_connection_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException) as error:
        raise (UnreachableError if isinstance(error, ssl.SSLCertVerificationError) else UnavailableError)(
            f"WebHDFS does not answer at {urlsplit(url).netloc}: {error}. Check dfs.namenode.http-address."
        ) from None


def _get_request_target(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.path}?{parts.query}"


@contextmanager
def _send_request(method: str, url: str) -> Iterator[HTTPResponse]:
    with closing(_open_connection(url)) as connection:
        with _translate_connection_errors(url):
            connection.request(method, _get_request_target(url))
            response = connection.getresponse()
        yield response


def _read_body(response: HTTPResponse) -> bytes:
    try:
        body = response.read()
    except (OSError, HTTPException) as error:
        raise OSError(errno.EIO, f"The WebHDFS response is incomplete: {error!r}") from None
    if response.status in (HTTPStatus.OK, HTTPStatus.CREATED):
        return body
    try:
        failure = json.loads(body)["RemoteException"]
        exception_name, message = failure["exception"], failure["message"].partition("\n")[0]
    except (ValueError, KeyError, TypeError):
        error_class = UnavailableError if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR else UnreachableError
        raise error_class(f"WebHDFS answered {response.status} {response.reason}.") from None
    if "StandbyException" in f"{exception_name} {message}":
        raise UnavailableError(f"No NameNode is active: {message}")
    raise OSError(_ERRNO_BY_EXCEPTION.get(exception_name, errno.EIO), message)


class _Reader(io.RawIOBase):
    def __init__(self, client: WebHdfs, path: str, length: int) -> None:
        self._client = client
        self._path = path
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = max(self._length - self._position, 0)
        size = remaining if size < 0 else min(size, remaining)
        try:
            data = self._client.read_range(self._path, self._position, size) if size else b""
        except FileNotFoundError:
            data = b""
        if len(data) != size:
            raise ConflictError("another writer replaced or removed the file while this job ran. Run the job again.")
        self._position += size
        return data


class _Upload:
    """A request body with chunked encoding, since its length is not known in advance."""

    closed = False  # `pq.ParquetWriter` requires this attribute.

    def __init__(self, connection: HTTPConnection, url: str) -> None:
        self._connection = connection
        self.length = 0
        connection.putrequest("PUT", _get_request_target(url))
        connection.putheader("Content-Type", "application/octet-stream")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders()

    def write(self, data: bytes) -> None:
        if data:
            self._send_chunk(data)
            self.length += len(data)

    def finish_request(self) -> None:
        self._send_chunk(b"")
        _read_body(self._connection.getresponse())

    def _send_chunk(self, chunk: bytes) -> None:
        try:
            self._connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        except ConnectionError:
            _read_body(self._connection.getresponse())  # The DataNode sends the cause before it closes the connection.
            raise
