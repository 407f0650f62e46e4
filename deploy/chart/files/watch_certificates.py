"""Answers the autoscaler's probes, so that the kubelet restarts it when its certificates change.

The autoscaler reads them once. The kubelet calls /started after each of its starts.
"""

import signal
import socket
import sys
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

folder, address, autoscaler = sys.argv[1:]


def certificates():
    return [Path(folder, name).read_bytes() for name in ("tls.crt", "ca.crt")]


def health():
    connection = HTTPConnection(autoscaler, timeout=8)
    try:
        connection.request("GET", "/health-check")
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    except (OSError, HTTPException) as error:
        return 500, f"the autoscaler does not answer: {error}"
    finally:
        connection.close()


class Probes(BaseHTTPRequestHandler):
    loaded = certificates()

    def do_GET(self):
        if self.path == "/started":
            Probes.loaded = certificates()
            status, text = 200, "OK"
        elif certificates() != Probes.loaded:
            status, text = 500, "the certificates have changed since the autoscaler read them"
        else:
            status, text = health()
        if status != 200:
            print(text)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process has no default
host, _, port = address.rpartition(":")
host = host.strip("[]")
if host == "::" and not socket.has_dualstack_ipv6():
    host = "0.0.0.0"
family = socket.AF_INET6 if ":" in host else socket.AF_INET
server = ThreadingHTTPServer((host, int(port)), Probes, bind_and_activate=False)
server.socket = socket.create_server((host, int(port)), family=family, dualstack_ipv6=host == "::")
server.serve_forever()
