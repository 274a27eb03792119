"""`cidrs` and `pods` rules, which bypass the proxy; addresses that are reused; and a company's own proxy."""

import base64
import socket
from contextlib import contextmanager

import pytest

from harness import BUSYBOX, HACK, SANDBOXES, SYSTEM, eventually, get, install, kubectl, run, unique, web, world
from harness.parts import parts
from harness.trail import records
from harness.values import pick
from harness.web import CA, NO_RULE, curl, reachable, trusting


def test_a_cidrs_rule_is_reached_directly_by_its_names_and_only_at_its_ports(new_tenant, site):
    direct = {"cidrs": [f"{world.API}/32"], "ports": [site.http], "names": ["api.test"]}
    box = new_tenant(template={"egress": [direct, site.rule("packages.test")]}).open()
    opened = f"api.test:{site.http}"
    eventually(lambda: reachable(box, opened))
    peer = ("-o", "/dev/null", "-w", "%{remote_ip} %{http_code}")
    assert [curl(box, *peer, site.url(host, scheme="http")) for host in ("api.test", world.API)] == [
        f"{world.API} 200"
    ] * 2
    closed = (f"api.test:{site.https}", f"shared-ip.test:{site.http}", f"{world.OTHER}:{site.http}")
    assert reachable(box, opened, *closed) == [opened]

    box.UpdateSession(egress={"rules": []})
    eventually(lambda: reachable(box, opened, f"{world.API}:{site.http}") == [])


def database(name):
    """A pod that says hello on port 8000, and its Service."""
    metadata = {"name": name, "namespace": SANDBOXES, "labels": {"app": name}}
    security = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    command = ["/bin/sh", "-c", "printf hello > /tmp/index.html; exec httpd -f -p 8000 -h /tmp"]
    container = {"name": "db", "image": BUSYBOX, "command": command, "securityContext": security}
    specs = {
        "Pod": {"containers": [container], "terminationGracePeriodSeconds": 0},
        "Service": {"selector": {"app": name}, "ports": [{"port": 8000}]},
    }
    return [{"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec} for kind, spec in specs.items()]


def test_a_connection_that_no_rule_allows_fails_at_once_and_is_named_and_audited(new_tenant, site):
    tenant = new_tenant(template={"egressOnRequest": [{"cidrs": [f"{world.API}/32"]}]})
    box = tenant.open()

    def connect(address, port, kind="SOCK_STREAM"):
        code = f"from socket import *; setdefaulttimeout(20); socket(type={kind}).connect(('{address}', {port}))"
        return box.Exec(argv=["python3", "-c", code])

    result = connect(world.API, site.http)
    assert b"Network is unreachable" in result.stderr
    assert web.blocked(result.blocked_hosts) == {(world.API, site.http): NO_RULE}
    (record,) = records(tenant, "connection", at_least=1)
    assert (record["verdict"], record["host"], record["port"]) == ("deny", world.API, site.http)

    # Neither the sandbox's own address nor a UDP socket is in question.
    own = tenant.pod_of(box.session.name)["status"]["podIP"]
    assert b"Connection refused" in connect(own, 9).stderr
    assert connect(world.API, site.http, "SOCK_DGRAM").exit_code == 0

    # A process that is already running gains a new rule, with no call to its pod in between.
    waiting = box.StartProcess(command=f"until curl -fs -m 2 http://{world.API}:{site.http}/; do sleep 0.1; done")
    box.UpdateSession(egress={"rules": [{"cidrs": [f"{world.API}/32"], "ports": [site.http]}]})
    eventually(site.requests)
    assert list(box.AttachProcess(process_id=waiting.id))[-1].result.exit_code == 0
    assert b"Network is unreachable" in connect(world.API, site.https).stderr


def test_a_pods_rule_reaches_its_database_by_name_whatever_the_proxy_variables_say(new_tenant):
    ours, theirs = unique("db"), unique("db")
    name = f"{ours}.{SANDBOXES}.svc.cluster.local"
    rule = {"pods": {"namespace": SANDBOXES, "labels": {"app": ours}}, "ports": [8000], "names": [name]}
    tenant = new_tenant(template={"egress": [rule, {"hosts": ["api.test"]}]})
    tenant.apply(*database(ours), *database(theirs))
    box = tenant.open()
    kubectl("wait", "--for=condition=Ready", f"pod/{ours}", f"pod/{theirs}", "--timeout=120s")
    eventually(lambda: reachable(box, f"{name}:8000"))
    assert box.sh("echo $http_proxy").startswith("http://")
    assert curl(box, f"http://{name}:8000/") == "hello"
    others = (f"{get('pod', theirs)['status']['podIP']}:8000", f"{theirs}.{SANDBOXES}.svc.cluster.local:8000")
    assert reachable(box, *others) == []


def test_a_wide_range_opens_neither_sandboxes_nor_thimble_nor_private_ranges(new_tenant, site):
    tenant = new_tenant(template={"egress": [{"cidrs": ["0.0.0.0/0"], "names": ["*.test"]}]})
    box, neighbour = tenant.open(), tenant.open()
    neighbour.StartProcess(command="python3 -m http.server 8000")
    eventually(lambda: reachable(neighbour, "127.0.0.1:8000"))
    ports = {"operator": [9090], "gateway": [8443, 8444, 9090], "egress": [8099, 8444, 9090]}
    of_parts = [
        f"{pod['status']['podIP']}:{port}"
        for pod in parts()
        for port in ports[pod["metadata"]["labels"]["app.kubernetes.io/component"]]
    ]
    with socket.create_server((install.NODE, 0)) as on_node:
        closed = [
            *of_parts,
            f"{get('service', 'thimble-gateway', namespace=SYSTEM)['spec']['clusterIP']}:443",
            f"{tenant.pod_of(neighbour.session.name)['status']['podIP']}:8000",
            f"{install.NODE}:{on_node.getsockname()[1]}",
            f"{world.INTRANET}:{site.http}",
        ]
        # Each of them listens, so it is the sandbox's rules that keep it out.
        for target in closed:
            socket.create_connection(target.split(":"), timeout=10).close()
        public = f"other.test:{site.http}"
        eventually(lambda: reachable(box, public))
        assert reachable(box, public, f"intranet.test:{site.http}", *closed) == [public]

    # Checked in the policy, so that no packet goes to a link-local address.
    (policy,) = get("networkpolicies", selector=f"thimble.dev/session={box.session.name}")
    assert "169.254.0.0/16" in policy["spec"]["egress"][0]["to"][0]["ipBlock"]["except"]


@pytest.mark.alone
def test_a_pod_that_inherits_an_address_inherits_nothing_else(new_tenant, site):
    token, direct = unique("token"), f"{world.OTHER}:{site.http}"
    rules = [site.rule("api.test", credential={"slot": "api"}), {"cidrs": [f"{world.OTHER}/32"]}]
    rich, poor = new_tenant(template={"egress": rules}), new_tenant(template={"egress": [site.rule("packages.test")]})
    first = rich.open()
    first.SetCredential(slot="api", value=token)
    eventually(lambda: reachable(first, direct))
    assert curl(first, site.url("api.test")) == "hello"
    assert curl(first, site.url("shared-ip.test")) == web.TUNNEL_REFUSED
    address = rich.pod_of(first.session.name)["status"]["podIP"]

    first.CloseSession()
    run(HACK, "next-ip", address)
    heir = poor.open()
    assert reachable(heir, direct) == []
    assert poor.pod_of(heir.session.name)["status"]["podIP"] == address
    assert curl(heir, "--insecure", site.url("api.test")) != "hello"
    assert curl(heir, site.url("packages.test", scheme="http")) == "hello"
    assert web.blocked(heir.ListBlockedHosts().hosts) == {("api.test", site.https): NO_RULE}
    assert [request["headers"].get("authorization") for request in site.requests()] == [f"Bearer {token}", None]


@contextmanager
def url_secret(url):
    name = unique("upstream")
    kubectl("create", "secret", "generic", name, f"--from-literal=url={url}", namespace=SYSTEM)
    try:
        yield name
    finally:
        kubectl("delete", "secret", name, namespace=SYSTEM)


@pytest.mark.alone
def test_allowed_traffic_goes_through_the_upstream_proxy_unless_it_is_bypassed(new_tenant, site, tmp_path):
    with web.serving(tmp_path / "proxy") as parent, url_secret(f"http://me:p%40ss@{world.OTHER}:{parent.http}") as name:
        upstream = {"secretName": name, "bypass": ["*.packages.test"]}
        rules = [
            site.rule("api.test", "files.packages.test", "intranet.test"),
            site.rule("packages.test", credential={"slot": "index"}),
        ]
        box = new_tenant(template={"egress": rules}).open()
        box.SetCredential(slot="index", value="token")
        with install.reconfigured({"egress": {"upstreamProxy": upstream}}):
            trusting(box)
            assert curl(box, "--cacert", CA, site.url("api.test")) == "hello"
            assert curl(box, site.url("api.test", scheme="http")) == "hello"
            assert curl(box, site.url("packages.test")) == "hello"
            assert curl(box, "--cacert", CA, site.url("files.packages.test")) == "hello"
            assert [curl(box, site.url(host)) for host in ("other.test", "intranet.test")] == [56, 56]

        password = "Basic " + base64.b64encode(b"me:p@ss").decode()
        assert [
            (seen["method"], seen["path"], seen["headers"]["proxy-authorization"]) for seen in parent.requests()
        ] == [
            ("CONNECT", f"api.test:{site.https}", password),
            ("GET", site.url("api.test", scheme="http"), password),
            ("CONNECT", f"packages.test:{site.https}", password),
        ]
    assert [pick(seen["headers"], "authorization", "proxy-authorization") for seen in site.requests()] == [
        (None, None),
        ("Bearer token", None),
        (None, None),
    ]
