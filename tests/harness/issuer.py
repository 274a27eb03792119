"""The OIDC issuer that the install knows as `corp`."""

import json
import ssl
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from harness import install
from harness.cluster import unique
from harness.node import http_server, taking_turns

URL = f"https://{install.NODE}:{install.ISSUER_PORT}"


def new_key(algorithm):
    return rsa.generate_private_key(65537, 2048) if algorithm == "RS256" else ec.generate_private_key(ec.SECP256R1())


class Issuer:
    def __init__(self):
        self.requests = []
        self.rotate("RS256")

    def rotate(self, algorithm):
        """Replaces its only key."""
        self.key, self.key_id, self.algorithm = new_key(algorithm), unique("key"), algorithm

    def token(self, key=None, key_id=None, algorithm=None, **claims):
        """A claim that is None is left out."""
        claims = {"iss": URL, "aud": "thimble", "sub": "backend", "exp": int(time.time()) + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm or self.algorithm, {"kid": key_id or self.key_id})

    def answer(self, path):
        self.requests.append(path)
        if path == "/.well-known/openid-configuration":
            return {"issuer": URL, "jwks_uri": f"{URL}/keys"}
        key = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        return {"keys": [key | {"kid": self.key_id}]}


@contextmanager
def serving(folder):
    """There is one port for it, so tests take turns."""
    issuer = Issuer()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps(issuer.answer(self.path)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*install.certificate(folder, f"IP:{install.NODE}"))
    with taking_turns("issuer"), http_server(Handler, install.ISSUER_PORT, tls):
        yield issuer
