"""The cost of the egress proxy."""

from collections.abc import Callable, Iterator
from statistics import median

from harness import eventually, run
from harness.install import STATE
from harness.world import API, serve
from measuring import in_turns, new_tenant, settle
from rows import Row

TCP_BYTES = 1 << 30
# Reads a number from each connection, and sends back that many bytes.
TCP_SERVER = """
import socket
listener = socket.create_server(("0.0.0.0", 0))
block = memoryview(bytes(1 << 20))
while True:
    with listener.accept()[0] as client:
        left = int(client.recv(32) or 0)
        while left:
            left -= client.send(block[:left])
"""
# Takes a file with a certificate and its key. Answers any request with 512 MiB.
HTTPS_SERVER = """
import socket, ssl, sys
block = bytes(1 << 20)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1])
listener = context.wrap_socket(socket.create_server(("0.0.0.0", 0)), server_side=True)
while True:
    with listener.accept()[0] as client:
        client.recv(4096)
        client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % (512 << 20))
        for _ in range(512):
            client.sendall(block)
"""
# Takes a host, a port, a size and a count, and prints the milliseconds of each fetch from TCP_SERVER. It reaches an
# address directly, and a name through the proxy.
TCP_CLIENT = """
import os, socket, sys, time
from urllib.parse import urlsplit
host = sys.argv[1]
port, size, count = map(int, sys.argv[2:])
is_direct = host[0].isdigit()
proxy = urlsplit(os.environ["HTTPS_PROXY"])
buffer = bytearray(1 << 20)
for _ in range(count):
    left = size
    began = time.perf_counter()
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
    new_key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-")
    pem = STATE / "bench.pem"
    pem.write_text(run("openssl", "req", "-x509", *new_key, "-subj", "/CN=packages.test").stdout)
    with serve(TCP_SERVER) as tcp, serve(HTTPS_SERVER, pem) as https:
        policy = {"extends": "coding", "overrides": {"network": "allow"}}
        rules = [{"hosts": ["packages.test"], "ports": [tcp.port, https.port]}, {"cidrs": [f"{API}/32"]}]
        with new_tenant(policy, {"egress": rules}) as tenant:
            box = tenant.open()
            box.Write(path="fetch.py", content=TCP_CLIENT.encode())
            # The NetworkPolicy that opens the direct path takes effect a moment after the session is ready.
            eventually(lambda: box.Exec(command=f"python fetch.py {API} {tcp.port} 1 1").exit_code == 0)
            settle()

            def fetch_time(host: str, size: int, count: int) -> float:
                times = box.sh(f"python fetch.py {host} {tcp.port} {size} {count}").split()
                return median(map(float, times))

            def https_rate(host: str) -> float:
                curl = f"curl -fsSk -o /dev/null -w '%{{speed_download}}' https://{host}:{https.port}/"
                return float(box.sh(curl)) / 1e6

            def tcp_rate(host: str) -> float:
                seconds = fetch_time(host, TCP_BYTES, 1) / 1000
                return TCP_BYTES / 1e6 / seconds

            def proxied_and_direct(measure: Callable[[str], float]) -> list[float]:
                return in_turns(11, lambda: measure("packages.test"), lambda: measure(API))

            proxied, direct = proxied_and_direct(https_rate)
            work = "HTTPS download by curl through the egress proxy"
            yield Row(work, proxied, "MB/s", direct, "direct", at_least=0.7)

            proxied, direct = proxied_and_direct(tcp_rate)
            yield Row("Bare TCP through the proxy", proxied, "MB/s", direct, "direct", at_least=0.7)

            proxied, direct = proxied_and_direct(lambda host: fetch_time(host, 1, 50))
            work = "A connection's first byte through the proxy"
            yield Row(work, proxied, "ms", direct, "direct", at_most=2, by_difference=True)
