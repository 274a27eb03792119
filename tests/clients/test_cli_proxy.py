"""The command line behind a company's proxy."""

import base64
import os
import select
import socket
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import yaml

from harness import kubectl, run
from harness.install import NODE
from harness.node import http_server

GATEWAY, API_SERVER = "thimble-gateway.thimble-system.svc:443", "kubernetes.default.svc:443"
PASSWORD = "Basic " + base64.b64encode(b"me:p@ss").decode()


@contextmanager
def proxy(routes):
    """Only it knows where the names in `routes` are. Yields its URL, and the destinations that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            if self.headers["proxy-authorization"] != PASSWORD or self.path not in routes:
                self.send_error(407)
                return
            with socket.create_connection(routes[self.path].rsplit(":", 1)) as server, suppress(OSError):
                self.send_response(200)
                self.end_headers()
                other = {self.connection: server, server: self.connection}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with http_server(Handler) as port:
        yield f"http://me:p%40ss@{NODE}:{port}", asked


def test_the_cli_goes_through_https_proxy_to_all_but_loopback_and_no_proxy(tenant, box, tmp_path):
    config = yaml.safe_load(kubectl("config", "view", "--raw", "--minify", "--flatten").stdout)
    cluster = config["clusters"][0]["cluster"]
    real = urlsplit(cluster["server"])
    routes = {GATEWAY: os.environ["THIMBLE_ADDR"], API_SERVER: real.netloc}
    clean = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}

    def cli(server=None, proxy_url=None, check=True, **variables):
        cluster.update({"server": server or real.geturl(), "proxy-url": proxy_url})
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        env = clean | {"THIMBLE_TOKEN": tenant.keys["agent"], "KUBECONFIG": str(tmp_path / "kubeconfig")} | variables
        asked.clear()
        done = run("thimble", "exec", box.thread, "--", "echo", "hello", env=env, check=check)
        return (done.stdout, set(asked)) if check else done.stderr

    with proxy(routes) as (url, asked):
        behind = f"https://{API_SERVER}"
        assert cli(HTTPS_PROXY=url) == ("hello\n", set())
        assert cli(HTTPS_PROXY=url, THIMBLE_ADDR=GATEWAY) == ("hello\n", {GATEWAY})
        assert cli(behind, https_proxy=url, NO_PROXY=",other.test", THIMBLE_ADDR="") == ("hello\n", {API_SERVER})
        assert cli(behind, proxy_url=url, THIMBLE_ADDR="") == ("hello\n", {API_SERVER})
        assert cli(HTTPS_PROXY=url, NO_PROXY=real.hostname, THIMBLE_ADDR="") == ("hello\n", set())

        complaint = cli(HTTPS_PROXY=url.replace("p%40ss", "guess"), THIMBLE_ADDR=GATEWAY, check=False)
        assert f"through the proxy http://{NODE}:" in complaint
        assert "authorization required" in complaint
        assert "guess" not in complaint
