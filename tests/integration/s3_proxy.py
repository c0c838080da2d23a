"""An HTTP proxy on loopback that forwards to the real S3 server, and injects faults into selected requests."""

import re
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.integration.servers import LOOPBACK

_CLIENT_BY_USER_AGENT = {"aws-sdk-cpp": "arrow", "Boto3": "boto3", "Hadoop": "spark"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    client: str
    access_key: str
    region: str


@dataclass(frozen=True)
class Fault:
    status: int
    code: str
    headers: dict = field(default_factory=dict)


SLOW_DOWN = Fault(503, "SlowDown")
ACCESS_DENIED = Fault(403, "AccessDenied")
REDIRECT = Fault(301, "PermanentRedirect")
NO_RESPONSE = Fault(0, "")


class S3Proxy(ThreadingHTTPServer):
    def __init__(self, upstream_endpoint):
        super().__init__((LOOPBACK, 0), _Handler)
        self.upstream_address = urlsplit(upstream_endpoint).netloc
        self.endpoint = f"http://{LOOPBACK}:{self.server_port}"
        self.select_fault = lambda request: None
        self.forwarded_requests = []
        self.failed_requests = []
        self.stopped = threading.Event()

    def handle_error(self, request, client_address):
        """Clients drop idle and timed-out connections, which is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self._read_body()
        scope = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", ""))
        client = next(
            (name for agent, name in _CLIENT_BY_USER_AGENT.items() if agent in self.headers.get("User-Agent", "")), ""
        )
        request = Request(self.command, self.path, client, *(scope.groups() if scope else ("", "")))
        fault = self.server.select_fault(request)
        (self.server.failed_requests if fault else self.server.forwarded_requests).append(request)
        if fault is NO_RESPONSE:
            self.server.stopped.wait()
        elif fault:
            content = f"<Error><Code>{fault.code}</Code><Message>Injected</Message></Error>".encode()
            self._send_reply(fault.status, {"Content-Type": "application/xml", **fault.headers}, content)
        else:
            self._forward_request(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def log_message(self, *_):
        """Keeps the job's stderr free of the access log."""

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(b"%x\r\n%b" % (size, self.rfile.read(size + 2)))
        return b"".join(chunks) + b"0\r\n" + self.rfile.readline()

    def _forward_request(self, body):
        with closing(HTTPConnection(self.server.upstream_address)) as connection:
            connection.request(self.command, self.path, body or None, dict(self.headers))  # Host is signed, and stays.
            response = connection.getresponse()
            headers = {key: value for key, value in response.getheaders() if key != "Transfer-Encoding"}
            self._send_reply(response.status, headers, response.read())

    def _send_reply(self, status, headers, content):
        self.send_response_only(status)
        for key, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def run_s3_proxy(upstream_endpoint):
    with S3Proxy(upstream_endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.stopped.set()
            proxy.shutdown()
