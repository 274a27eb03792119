"""Receives the announcements of approvals."""

import json
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from harness.install import WEBHOOK_PORT
from harness.node import http_server, taking_turns


@contextmanager
def webhook(tenant, *failures):
    """Yields the tenant's deliveries. The first get the `failures`, each a status and its headers, in turn."""
    deliveries, failures = [], list(failures)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            is_ours = json.loads(body)["approval"]["tenant"] == tenant.id
            if is_ours:
                deliveries.append((self.headers["thimble-signature"], body, time.monotonic()))
            status, headers = failures.pop(0) if is_ours and failures else (204, {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    with taking_turns("webhook"), http_server(Handler, WEBHOOK_PORT):
        yield deliveries
