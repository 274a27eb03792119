"""registry_front.py LISTEN BACKEND CERTIFICATE KEY MODE_FILE: serves a registry over TLS, well or badly.

The mode file is read for each request. `slow` delays every answer, `failing` answers 503, and `normal` does neither.
"""

import shutil
import ssl
import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SLOW_SECONDS = 12
LISTEN, BACKEND, CERTIFICATE, KEY, MODE_FILE = sys.argv[1:]


class Front(BaseHTTPRequestHandler):
    def read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Transfer-Encoding"]
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def relay(self) -> None:
        mode = Path(MODE_FILE).read_text().strip()
        if mode == "failing":
            self.send_error(503)
            return
        if mode == "slow":
            time.sleep(SLOW_SECONDS)
        body = self.read_body()
        backend = HTTPConnection(BACKEND)
        backend.request(self.command, self.path, body, dict(self.headers.items()))
        with backend.getresponse() as response:
            self.send_response(response.status)
            for name, value in response.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            shutil.copyfileobj(response, self.wfile)
        backend.close()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = relay


if __name__ == "__main__":
    host, port = LISTEN.split(":")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, KEY)
    server = ThreadingHTTPServer((host, int(port)), Front)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()
