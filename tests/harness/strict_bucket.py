"""Stands in front of an S3 store, and is as particular as the providers that cannot be run here."""

import base64
import hashlib
import http.client
import ssl
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from harness.install import NODE, certificate
from harness.node import http_server

LOCKED = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock parameters"


def error(status, code, message="", **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


DENIED = error(403, "AccessDenied")


class StrictBucket:
    """It has a private CA, wants a checksum with each upload, and answers 403 for a key that is missing."""

    def __init__(self, upstream):
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = None
        self.writes = Counter()
        # Takes a method and a path. It may wait, and returns a reply to give in place of the store's, or None.
        self.fault = None

    @contextmanager
    def failing(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def answer(self, method, path, headers, body):
        if (fault := self.fault) and (reply := fault(method, path)):
            return reply
        checksum = base64.b64encode(hashlib.sha256(body).digest()).decode()
        if method == "PUT" and headers.get("x-amz-checksum-sha256") != checksum:
            return error(400, "InvalidRequest", LOCKED)
        connection = http.client.HTTPConnection(self.upstream, timeout=60)
        try:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            content = reply.read()
        finally:
            connection.close()
        if method in ("GET", "HEAD") and reply.status == 404:
            return DENIED
        if method == "PUT" and reply.status == 200:
            self.writes[path] += 1
        kept = {name.lower(): value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
        return reply.status, kept, content


@contextmanager
def serving(folder, upstream):
    bucket = StrictBucket(upstream)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, content = bucket.answer(self.command, self.path, self.headers, body)
            # The gateway may have given up on a reply that was held back.
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in ({"content-length": len(content)} | headers).items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate(folder, f"IP:{NODE}"))
    with http_server(Handler, tls=tls) as port:
        bucket.endpoint = f"https://{NODE}:{port}"
        yield bucket
