"""A watch that stalls: its connection stays open, and nothing comes."""

import re
import secrets
from contextlib import ExitStack, contextmanager

import pytest

from harness import BUSYBOX, eventually, kubectl, outcome, run
from harness.parts import leader, parts
from harness.watching import watch

PADDING = 50_000


def bytes_sent_to(pod):
    """For each of the pod's connections to the API server, by its port."""
    server = re.search(r":(\d+)$", kubectl("config", "view", "-o", "jsonpath={..server}").stdout)[1]
    sockets = run("ss", "-HOnti", "state", "established", f"sport = :{server} and dst {pod['status']['podIP']}").stdout
    return {port: int(sent) for port, sent in re.findall(r":(\d+) .*\bbytes_sent:(\d+)", sockets.replace(server, ""))}


@contextmanager
def stalled_watch(pod, target):
    """Finds the connection that tells the pod of a large change to the target, and drops all that follows on it."""
    before = bytes_sent_to(pod)
    kubectl("annotate", "--overwrite", target, f"padding={secrets.token_hex(PADDING // 2)}")
    ports = eventually(
        lambda: [port for port, sent in bytes_sent_to(pod).items() if sent - before.get(port, 0) >= PADDING], every=0.3
    )
    with ExitStack() as undo:
        for port in ports:
            rule = ("OUTPUT", "-d", pod["status"]["podIP"], "-p", "tcp", "--dport", port, "-j", "DROP")
            run("iptables", "-w", "-I", *rule)
            undo.callback(run, "iptables", "-w", "-D", *rule)
        yield


@pytest.mark.alone
def test_a_stalled_watch_overfills_no_pool_and_is_begun_again(new_tenant):
    tenant, departing = new_tenant(template={"image": BUSYBOX, "warm": 1}), new_tenant()
    tenant.await_warm()
    (pod,), (gateway,) = tenant.pods(), parts("gateway", ready=True)
    with (
        watch("pods", f"thimble.dev/template={tenant.id}") as events,
        stalled_watch(leader(), f"pod/{pod['metadata']['name']}"),
        stalled_watch(gateway, f"sandboxtenant/{departing.id}"),
    ):
        departing.set_spec(access=[])
        tenant.set_template(warm=3)
        for number in range(5):
            kubectl("annotate", "--overwrite", "sandboxtemplate", tenant.id, f"edit={number}")

        eventually(lambda: outcome(departing.agent.ListSessions) == "UNAUTHENTICATED", every=0.5)
        tenant.await_warm()
    assert max(len(pods) for pods in events.moments()) == 3
    assert len({pod["metadata"]["uid"] for _, _, pod in events}) == 3
