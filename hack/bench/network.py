"""The cost of the egress proxy."""

from collections.abc import Callable, Iterator

from harness import eventually, run
from harness.install import STATE
from harness.world import API, serve
from measuring import Row, in_turns, median, new_tenant, settle

SIZE = 1 << 30
# It answers any first bytes with as many as they name, and so serves as a tunnel's far end.
SERVER = """
import socket
listener, block = socket.create_server(("0.0.0.0", 0)), memoryview(bytes(1 << 20))
while True:
    with listener.accept()[0] as client:
        left = int(client.recv(32) or 0)
        while left:
            left -= client.send(block[:left])
"""
HTTPS_SERVER = """
import socket, ssl, sys
context, block = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), bytes(1 << 20)
context.load_cert_chain(sys.argv[1])
listener = context.wrap_socket(socket.create_server(("0.0.0.0", 0)), server_side=True)
while True:
    with listener.accept()[0] as client:
        client.recv(4096)
        client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % (512 << 20))
        for _ in range(512):
            client.sendall(block)
"""
CLIENT = """
import os, socket, sys, time
from urllib.parse import urlsplit
host, port, size, count = sys.argv[1], *map(int, sys.argv[2:])
proxy, buffer = urlsplit(os.environ["HTTPS_PROXY"]), bytearray(1 << 20)
for _ in range(count):
    began, left, is_direct = time.perf_counter(), size, host[0].isdigit()
    with socket.create_connection((host, port) if is_direct else (proxy.hostname, proxy.port), 5) as server:
        if not is_direct:
            server.sendall(f"CONNECT {host}:{port} HTTP/1.1\\r\\n\\r\\n".encode())
            assert b" 200 " in server.recv(4096)
        server.sendall(str(size).encode())
        while left:
            left -= server.recv_into(buffer) or sys.exit("cut short")
    print((time.perf_counter() - began) * 1000)
"""


def measure() -> Iterator[Row]:
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-")
    pair = STATE / "bench.pem"
    pair.write_text(run("openssl", "req", "-x509", *key, "-subj", "/CN=packages.test").stdout)
    with serve(SERVER) as server, serve(HTTPS_SERVER, pair) as https:
        rules = [{"hosts": ["packages.test"], "ports": [server.port, https.port]}, {"cidrs": [f"{API}/32"]}]
        with new_tenant({"extends": "coding", "overrides": {"network": "allow"}}, {"egress": rules}) as tenant:
            box = tenant.open()
            box.Write(path="fetch.py", content=CLIENT.encode())
            eventually(lambda: box.Exec(command=f"python fetch.py {API} {server.port} 1 1").exit_code == 0)
            settle()

            def fetch(host: str, size: int, count: int) -> float:
                return median(map(float, box.sh(f"python fetch.py {host} {server.port} {size} {count}").split()))

            def download(host: str) -> float:
                curl = f"curl -fsSk -o /dev/null -w '%{{speed_download}}' https://{host}:{https.port}/"
                return float(box.sh(curl)) / 1e6

            def both_ways(measure: Callable[[str], float]) -> list[float]:
                return in_turns(11, lambda: measure("packages.test"), lambda: measure(API))

            proxied, direct = both_ways(download)
            yield Row(
                "HTTPS download by curl through the egress proxy", proxied, "MB/s", direct, "direct", at_least=0.7
            )
            proxied, direct = both_ways(lambda host: SIZE / 1000 / fetch(host, SIZE, 1))
            yield Row("Bare TCP through it", proxied, "MB/s", direct, "direct", at_least=0.7)
            proxied, direct = both_ways(lambda host: fetch(host, 1, 50))
            yield Row("A connection's first byte through it", proxied, "ms", direct, "direct", at_most=2, over=True)
