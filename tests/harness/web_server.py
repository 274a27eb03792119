"""A web server, git host and forward proxy for `world`. It prints each request as a line of JSON.

Arguments: a folder with tls.crt and tls.key, the plain port, the TLS port, and JSON that maps names to addresses.
"""

import json
import os
import select
import socket
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

FOLDER, ADDRESSES = Path(sys.argv[1]), json.loads(sys.argv[4])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, *_):
        pass

    def note(self, event="request"):
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_tls = isinstance(self.connection, ssl.SSLSocket)
        entry = {"event": event, "method": self.command, "path": self.path, "tls": is_tls, "headers": headers}
        os.write(1, json.dumps(entry | {"time": time.time()}).encode() + b"\n")

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def answer(self):
        self.note()
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        file, password = FOLDER / "www" / url.path.lstrip("/"), FOLDER / "authorization"
        if url.path.startswith("/acme/") and self.headers["Authorization"] != password.read_text():
            self.reply(401, headers=[("WWW-Authenticate", "Basic")])
        elif ".git/" in url.path:
            self.git(url, body)
        elif url.path == "/redirect":
            self.reply(302, headers=[("Location", url.query)])
        elif url.path == "/hold":
            self.hold()
        elif (file / "index.html").is_file():
            self.reply(200, (file / "index.html").read_bytes(), [("Content-Type", "text/html")])
        else:
            self.reply(200, file.read_bytes() if file.is_file() else b"hello")

    do_GET = do_POST = do_PUT = do_DELETE = do_TRACE = answer

    def hold(self):
        """Begins a reply that never ends, and notes when the other side closes."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\nheld")
        try:
            self.rfile.read()
        finally:
            self.note("closed")

    def git(self, url, body):
        variables = {
            "GIT_PROJECT_ROOT": str(FOLDER / "www"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "anyone",  # with a user, git accepts pushes
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        done = subprocess.run(["git", "http-backend"], input=body, env=os.environ | variables, capture_output=True)
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        self.reply(200, content, [line.split(": ", 1) for line in head.decode().splitlines()])

    def do_CONNECT(self):
        self.note()
        host, port = self.path.split(":")
        with socket.create_connection((ADDRESSES[host], port)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        # The base class would look up its own name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


plain, secure = (Server(("", int(port)), Handler) for port in sys.argv[2:4])
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(FOLDER / "tls.crt", FOLDER / "tls.key")
secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=plain.serve_forever).start()
secure.serve_forever()
