"""`hosts` rules: what passes the proxy, what does not, and what is said about it."""

import time

import pytest

from harness import eventually, kubectl, refused, unique, web, world
from harness.clock import outlast
from harness.parts import parts
from harness.trail import records
from harness.values import pick
from harness.web import (
    CA,
    NO_ROUTE,
    NO_RULE,
    TLS_REFUSED,
    TUNNEL_REFUSED,
    UNRESOLVED,
    WITHOUT_PROXY,
    blocked,
    curl,
    trusting,
)

PRIVATE = "it resolves to a private or cluster address, which the rule's allowRanges do not grant"
# A failed command also names what was blocked this many seconds before it began.
BLOCKED_SLACK = 0.05


@pytest.fixture
def usual_site(turn, tmp_path):
    with web.serving_on_web_ports(tmp_path) as site:
        yield site


def test_pip_git_and_curl_work_with_and_without_the_proxy_variables(new_tenant, usual_site):
    usual_site.add_package("simple", "https://files.packages.test")
    usual_site.add_repository("public.git")
    tenant = new_tenant(template={"egress": [{"hosts": ["packages.test", "*.packages.test", "api.test"]}]})
    box = trusting(tenant.open())
    assert box.sh("echo $HTTPS_PROXY").startswith("http://")
    work = f"""set -e; cd "$(mktemp -d)"
        pip install -q --no-cache-dir --cert {CA} --index-url https://packages.test/simple --target . greeting
        python -c 'import greeting; print(greeting.TEXT)'
        git -c http.sslCAInfo={CA} clone -q https://api.test/public.git && git -C public log --format=%s
        curl -fsS --cacert {CA} https://api.test/ http://api.test/"""
    assert [box.sh(prefix + work) for prefix in ("", WITHOUT_PROXY)] == ["installed\nfirst\nhellohello"] * 2


def test_other_hosts_fail_at_once_even_at_an_allowed_hosts_address(new_tenant, usual_site):
    box = trusting(new_tenant(template={"egress": [{"hosts": ["api.test", "*.packages.test"]}]}).open())
    assert curl(box, "http://api.test/") == "hello"

    # Each exit code is that of a refusal: waiting would end in 28.
    for host in ("other.test", "shared-ip.test", "packages.test"):
        assert curl(box, f"https://{host}/") == TUNNEL_REFUSED
        assert curl(box, f"http://{host}/") == f"Thimble blocked {host}:80: {NO_RULE}.\n"
        assert curl(box, f"https://{host}/", proxy=False) == UNRESOLVED
    assert curl(box, "https://api.test:8443/") == TUNNEL_REFUSED
    assert curl(box, f"https://{world.API}/") == TUNNEL_REFUSED
    no_addresses = "only host names can be allowed here, not addresses"
    assert curl(box, f"http://{world.API}/") == f"Thimble blocked {world.API}:80: {no_addresses}.\n"
    assert [curl(box, f"{scheme}://{world.API}/", proxy=False) for scheme in ("http", "https")] == [NO_ROUTE] * 2
    assert curl(box, "https://api.test:8443/", proxy=False) == NO_ROUTE
    assert web.reachable(box, f"{world.API}:80", f"{world.API}:443") == []
    assert [request["headers"]["host"] for request in usual_site.requests()] == ["api.test"]


def test_a_tls_name_or_host_header_that_differs_is_refused(new_tenant, usual_site):
    box = trusting(new_tenant(template={"egress": [{"hosts": ["api.test"]}]}).open())
    other_name = ("--cacert", CA, "--connect-to", "shared-ip.test:443:api.test:443", "https://shared-ip.test/")
    assert [curl(box, *other_name, proxy=proxy) for proxy in (True, False)] == [TLS_REFUSED] * 2
    assert blocked(box.ListBlockedHosts().hosts) == {
        ("api.test", 443): "the TLS name differs from the host that was allowed",
        ("shared-ip.test", 443): NO_RULE,
    }

    other_header = ("-H", "Host: shared-ip.test", "http://api.test/")
    differs = "Thimble blocked api.test:80: the Host header differs from the host that was allowed.\n"
    assert [curl(box, *other_header), curl(box, "--proxytunnel", *other_header)] == [differs] * 2
    assert curl(box, *other_header, proxy=False) == f"Thimble blocked shared-ip.test:80: {NO_RULE}.\n"
    assert usual_site.requests() == []


def test_only_allowed_names_reach_the_clusters_name_server(new_tenant, site):
    allowed, leak = unique("allowed"), unique("leak")
    box = new_tenant(template={"egress": [site.rule(f"*.{allowed}.test")]}).open()
    for name in (
        f"{leak}.test",
        f"{leak}.api.test",
        leak,
        f"{leak}.default.svc.cluster.local",
        f"{leak}{allowed}.test",
    ):
        assert curl(box, site.url(name), proxy=False) == UNRESOLVED
        assert curl(box, site.url(name)) == TUNNEL_REFUSED
    unknown = f"www.{allowed}.test"
    failure = f"Thimble allows {unknown}:{site.http}, but cannot reach it: its name does not resolve.\n"
    assert curl(box, site.url(unknown, scheme="http")) == failure

    def log_with_the_allowed_name():
        log = kubectl("logs", "ds/coredns", namespace="kube-system").stdout
        return unknown in log and log

    assert leak not in eventually(log_with_the_allowed_name, every=0.5)


def test_a_name_with_a_private_address_needs_its_own_rule_to_grant_the_range(new_tenant, site):
    elsewhere = site.rule("api.test", allowRanges=["10.50.0.0/24"])
    tenant = new_tenant(template={"egress": [site.rule("intranet.test", allowRanges=["0.0.0.0/0"]), elsewhere]})
    box, url = tenant.open(), site.url("intranet.test", scheme="http")
    assert curl(box, url) == f"Thimble blocked intranet.test:{site.http}: {PRIVATE}.\n"
    assert curl(box, site.url("intranet.test")) == TUNNEL_REFUSED
    assert site.requests() == []

    tenant.set_template(egress=[site.rule("intranet.test", allowRanges=["10.50.0.0/24"])])
    eventually(lambda: curl(box, url) == "hello")


def test_sessions_from_one_warm_pool_have_their_own_rules_from_the_first_packet(new_tenant, site):
    hosts = ("api.test", "other.test")
    tenant = new_tenant(template={"warm": 2, "egressOnRequest": [site.rule("*.test")]})
    tenant.await_warm()
    pool, seen, used = {pod["metadata"]["name"] for pod in tenant.pods()}, [], set()
    for own in hosts:
        box = tenant.open(egress={"rules": [{"hosts": [own]}]})
        seen.append([curl(box, site.url(host, scheme="http")) for host in hosts])
        used.add(tenant.pod_of(box.session.name)["metadata"]["name"])
    refusals = [f"Thimble blocked {host}:{site.http}: {NO_RULE}.\n" for host in hosts]
    assert (seen, used) == ([["hello", refusals[1]], [refusals[0], "hello"]], pool)

    with refused("NOT_GRANTED"):
        tenant.open(egress={"rules": [{"hosts": ["example.com"]}]})


def test_a_change_of_rules_closes_within_a_second_only_what_it_no_longer_allows(new_tenant, site):
    tenant = new_tenant(template={"egressOnRequest": [site.rule("*.test")]})
    box = trusting(tenant.open(egress={"rules": [{"hosts": ["api.test", "other.test"]}]}))
    urls = [site.url(host, "/hold", scheme) for host in ("api.test", "other.test") for scheme in ("http", "https")]
    held = [box.StartProcess(argv=["curl", "-sS", "--cacert", CA, url]).id for url in urls]
    eventually(lambda: len(site.requests()) == 4)

    def closed(count):
        ends = eventually(lambda: len(ends := site.requests("closed")) >= count and ends)
        return [end["headers"]["host"].split(":")[0] for end in ends], ends[-1]["time"]

    box.UpdateSession(egress={"rules": [{"hosts": ["api.test", "packages.test"]}]})
    changed_at = time.time()
    hosts, closed_at = closed(2)
    assert (hosts, closed_at - changed_at < 1) == (["other.test"] * 2, True)
    assert all(box.WaitProcess(process_id=process).exit_code for process in held[2:])
    assert curl(box, "--cacert", CA, site.url("packages.test")) == "hello"
    assert curl(box, site.url("other.test")) == TUNNEL_REFUSED
    assert {process.id for process in box.ListProcesses().processes if process.running} == set(held[:2])

    tenant.set_template(egressOnRequest=[site.rule("packages.test")])
    changed_at = time.time()
    hosts, closed_at = closed(4)
    assert (hosts[2:], closed_at - changed_at < 1) == (["api.test"] * 2, True)


FILL = """
import os, socket, sys, time
from urllib.parse import urlsplit

proxy, held = urlsplit(os.environ["HTTPS_PROXY"]), []

def connect():
    tunnel = socket.create_connection((proxy.hostname, proxy.port))
    tunnel.sendall(f"CONNECT {sys.argv[1]} HTTP/1.1\\r\\n\\r\\n".encode())
    is_open = b" 200 " in tunnel.recv(1000)
    held.append(tunnel) if is_open else tunnel.close()
    return is_open

for _ in range(int(sys.argv[2])):
    connect()
print(len(held), flush=True)
time.sleep(600)
"""


def test_a_sessions_connections_are_limited_and_anothers_are_not_affected(new_tenant, site):
    tenant = new_tenant(template={"egress": [site.rule("api.test")]})
    greedy, modest, url = tenant.open(), tenant.open(), site.url("api.test", scheme="http")
    limit = 256 * len(parts("egress"))
    events = greedy.ExecStream(argv=["python3", "-c", FILL, f"api.test:{site.http}", str(limit + 200)])
    assert int(next(event.stdout.data for event in events if event.stdout.data)) == limit
    assert curl(greedy, url) == f"Thimble blocked api.test:{site.http}: the session has 256 connections open.\n"
    assert curl(modest, url) == "hello"
    events.cancel()
    eventually(lambda: curl(greedy, url) == "hello")


def test_connections_are_audited_and_a_failed_command_names_what_was_blocked(new_tenant, site):
    site.file("large").write_bytes(bytes(300_000))
    tenant = new_tenant(template={"egress": [site.rule("api.test")]})
    box = trusting(tenant.open())
    assert curl(box, "--cacert", CA, "-o", "/dev/null", site.url("api.test", "/large")) == ""
    by_proxy = box.Exec(command=f"curl {site.url('other.test')}")
    assert blocked(by_proxy.blocked_hosts) == {("other.test", site.https): NO_RULE}
    by_name = box.Exec(command=f"{WITHOUT_PROXY} curl {site.url('packages.test')}")
    assert blocked(by_name.blocked_hosts)[("packages.test", 0)] == NO_RULE
    assert blocked(box.ListBlockedHosts().hosts) == {("other.test", site.https): NO_RULE, ("packages.test", 0): NO_RULE}
    outlast(BLOCKED_SLACK, margin=0.1)
    assert blocked(box.Exec(command="false").blocked_hosts).keys() <= {("packages.test", 0)}

    def audited():
        found = records(tenant, "connection")
        assert {pick(record, "tenant", "thread", "host", "port", "verdict") for record in found} == {
            (tenant.id, box.thread, "api.test", site.https, "allow"),
            (tenant.id, box.thread, "other.test", site.https, "deny"),
            (tenant.id, box.thread, "packages.test", None, "deny"),
        }
        return [record for record in found if record["verdict"] == "allow"]

    (allowed,) = eventually(audited, every=0.5)
    assert 300_000 < allowed["bytesReceived"] < 310_000
    assert 100 < allowed["bytesSent"] < 5000
