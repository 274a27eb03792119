"""Receives the announcements of approvals."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from harness.install import WEBHOOK_PORT
from harness.node import http_server, taking_turns


@contextmanager
def webhook(tenant, failures=0):
    """Yields the tenant's deliveries, of which the first few are answered with an error."""
    deliveries = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            is_ours = json.loads(body)["approval"]["tenant"] == tenant.id
            if is_ours:
                deliveries.append((self.headers["thimble-signature"], body))
            self.send_response(503 if is_ours and len(deliveries) <= failures else 204)
            self.end_headers()

    with taking_turns("webhook"), http_server(Handler, WEBHOOK_PORT):
        yield deliveries
