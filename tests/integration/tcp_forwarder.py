"""Give a server on loopback a second address."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class ForwardingServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


@contextmanager
def forward_tcp(address, target_address):
    class ForwardingHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(target_address) as target, suppress(ConnectionError):
                peers = {self.request: target, target: self.request}
                while data := (sender := select.select(list(peers), [], [])[0][0]).recv(2**16):
                    peers[sender].sendall(data)

    with ForwardingServer(address, ForwardingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
