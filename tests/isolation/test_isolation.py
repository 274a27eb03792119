"""What a sandbox can reach, what it can change, and what Thimble's own parts may do."""

import json
import socket
import ssl

import pytest

from harness import BUSYBOX, SANDBOXES, SYSTEM, eventually, get, kubectl, run, web, world
from harness.values import pick

DAEMON_PORT = 7411

LISTENER = """
import signal, socket
listeners = [socket.create_server(("", 0), backlog=256) for _ in range(2)]
signal.pause()
"""


def reached(box, **targets):
    addresses = {name: f"{host}:{port}" for name, (host, port) in targets.items()}
    answered = web.reachable(box, *addresses.values())
    return [name for name, address in addresses.items() if address in answered]


def service(name, namespace):
    spec = get("service", name, namespace=namespace)["spec"]
    return spec["clusterIP"], spec["ports"][0]["port"]


def listen_in(box, port):
    box.StartProcess(argv=["python3", "-m", "http.server", str(port)])
    eventually(lambda: reached(box, itself=("127.0.0.1", port)), every=0.5)


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_a_sandbox_reaches_its_listed_address_and_port_and_nothing_else(new_tenant, start):
    template = {"warm": int(start == "warm"), "egressOnRequest": [{"cidrs": ["203.0.113.0/24"]}]}
    tenant = new_tenant(template=template)
    tenant.await_warm()
    pool = [pod["metadata"]["name"] for pod in tenant.pods()]
    with world.serve(LISTENER, listeners=2) as server:
        listed, unlisted = server.ports
        box = tenant.open(env={"OWN": "value"}, egress={"rules": [{"cidrs": [f"{world.API}/32"], "ports": [listed]}]})
        assert (tenant.pod_of(box.session.name)["metadata"]["name"] in pool) == (start == "warm")
        assert box.sh("printenv OWN") == "value\n"

        neighbour = tenant.open()
        listen_in(neighbour, 8000)
        neighbour_address = tenant.pod_of(neighbour.session.name)["status"]["podIP"]
        gateway = get("pods", selector="app.kubernetes.io/component=gateway", namespace=SYSTEM)[0]["status"]["podIP"]
        (api_server,) = get("endpointslices", selector="kubernetes.io/service-name=kubernetes", namespace="default")
        targets = {
            "listed": (world.API, listed),
            "another port": (world.API, unlisted),
            "another address": (world.OTHER, listed),
            "another sandbox": (neighbour_address, 8000),
            "another sandbox's daemon": (neighbour_address, DAEMON_PORT),
            "the gateway": (gateway, 8443),
            "the gateway's internal port": (gateway, 8444),
            "the gateway's service": service("thimble-gateway", SYSTEM),
            "the API server": (api_server["endpoints"][0]["addresses"][0], api_server["ports"][0]["port"]),
            "the API server's service": service("kubernetes", "default"),
        }
        # The node passes every policy, so this shows that silence below is the policy's doing.
        for target in targets.values():
            socket.create_connection(target, timeout=10).close()
        eventually(lambda: reached(box, listed=targets["listed"]))
        assert reached(box, **targets) == ["listed"]
        assert reached(neighbour, listed=targets["listed"]) == []


def test_a_pods_rule_opens_the_pods_that_it_selects_until_the_template_takes_it_back(new_tenant):
    tenant = new_tenant()
    labels = {"example.com/server": tenant.id}
    security = {"runAsNonRoot": True, "runAsUser": 1000, "allowPrivilegeEscalation": False}
    security |= {"capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"name": "server", "image": BUSYBOX, "securityContext": security}
    container["command"] = ["sh", "-c", "httpd -p 8001 && httpd -f -p 8000"]
    container["resources"] = {"requests": {"cpu": "1m"}, "limits": {"cpu": "1", "memory": "32Mi"}}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    server = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": tenant.id, "labels": labels}, "spec": spec}
    kubectl("create", "-f", "-", input=json.dumps(server), namespace="default")
    try:
        tenant.set_template(egress=[{"pods": {"namespace": "default", "labels": labels}, "ports": [8000]}])
        box = tenant.open()
        kubectl("wait", f"pod/{tenant.id}", "--for=condition=Ready", "--timeout=120s", namespace="default")
        address = get("pod", tenant.id, namespace="default")["status"]["podIP"]
        eventually(lambda: reached(box, listed=(address, 8000)))
        socket.create_connection((address, 8001), timeout=10).close()
        assert reached(box, listed=(address, 8000), unlisted=(address, 8001)) == ["listed"]
        tenant.set_template(egress=[])
        eventually(lambda: not reached(box, listed=(address, 8000)))
    finally:
        kubectl("delete", "pod", tenant.id, "--wait=false", namespace="default")


def test_a_sandbox_is_unprivileged_and_has_its_limits(tenant):
    box = tenant.open(resources={"cpu": "500m", "memory": "256Mi", "disk": "1Gi"})
    status = dict(line.split(":", 1) for line in box.sh("cat /proc/self/status").splitlines())
    assert "0" not in status["Uid"].split() + status["Gid"].split()
    flags = [value.strip() for value in pick(status, "CapEff", "CapPrm", "CapBnd", "NoNewPrivs", "Seccomp")]
    assert flags == ["0" * 16] * 3 + ["1", "2"]

    mounts = {line.split()[1]: line.split()[3].split(",")[0] for line in box.sh("cat /proc/mounts").splitlines()}
    assert pick(mounts, "/", "/.thimble/bin", "/.thimble/trust") == ("ro", "ro", "ro")
    box.sh('touch /workspace/a /tmp/a "$HOME/a"')
    assert [path for path in mounts if "secrets" in path] == []
    assert [line for line in box.sh("env").splitlines() if line.startswith("THIMBLE_") or "_SERVICE_" in line] == []

    spec = tenant.pod_of(box.session.name)["spec"]
    assert pick(spec, "automountServiceAccountToken", "enableServiceLinks") == (False, False)
    limits = {container["name"]: container["resources"]["limits"] for container in spec["containers"]}
    assert limits["sandbox"] == {"cpu": "500m", "memory": "256Mi", "ephemeral-storage": "1Gi"}


def test_the_daemon_refuses_a_client_that_has_no_certificate(tenant, box):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    address = tenant.pod_of(box.session.name)["status"]["podIP"]
    with (
        socket.create_connection((address, DAEMON_PORT), timeout=30) as connection,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
    ):
        context.wrap_socket(connection).recv(1)
    assert box.sh("echo well") == "well\n"


def test_the_namespaces_enforce_restricted_pods_and_the_sandboxes_have_a_backstop_quota():
    for name in (SYSTEM, SANDBOXES):
        assert get("namespace", name)["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    assert get("resourcequota", "thimble")["spec"]["hard"]


def test_no_part_may_enter_a_pod_or_touch_pods_outside_the_sandbox_namespaces():
    questions = [
        (part, namespace, verb, subresource)
        for part in ("operator", "gateway", "egress")
        for namespace in (SANDBOXES, SYSTEM, "default", "")
        for verb in ("get", "list", "create", "patch", "delete")
        for subresource in ("", "exec", "attach", "portforward", "proxy", "ephemeralcontainers")
        if not subresource or (namespace == SANDBOXES and verb in ("get", "create", "patch"))
    ]

    def review(part, namespace, verb, subresource):
        action = {"namespace": namespace, "verb": verb, "resource": "pods", "subresource": subresource}
        spec = {"user": f"system:serviceaccount:{SYSTEM}:thimble-{part}", "resourceAttributes": action}
        return {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec}

    reviews = json.dumps({"apiVersion": "v1", "kind": "List", "items": [review(*question) for question in questions]})
    answers = run("kubectl", "create", "--validate=false", "-f", "-", "-o=jsonpath={.status.allowed} ", input=reviews)
    allowed = [question for question, answer in zip(questions, answers.stdout.split(), strict=True) if answer == "true"]
    assert allowed == [
        *(("operator", SANDBOXES, verb, "") for verb in ("get", "list", "create", "patch", "delete")),
        ("gateway", SANDBOXES, "list", ""),
        ("egress", SANDBOXES, "list", ""),
    ]
