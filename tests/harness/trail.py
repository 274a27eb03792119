"""A tenant's audit trail, and the parts that write it."""

import json
import os
import signal
import urllib.request
from contextlib import suppress
from pathlib import Path

from harness.cluster import SYSTEM, eventually, get, kubectl, run


def records(tenant, kind=None, **filters):
    """Oldest first, as dicts."""
    found, token = [], ""
    while True:
        page = tenant.auditor.ListRecords(page_size=1000, page_token=token, **filters)
        found += [json.loads(record.json) for record in page.records if kind in (None, record.kind)]
        if not (token := page.next_page_token):
            return found


def pick(record, *fields):
    return tuple(record.get(field) for field in fields)


def parts(component=None):
    """The pods of Thimble's own parts."""
    components = component or "operator,gateway,egress"
    pods = get("pods", selector=f"app.kubernetes.io/component in ({components})", namespace=SYSTEM)
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def logs(component=None):
    return "".join(kubectl("logs", pod["metadata"]["name"], namespace=SYSTEM).stdout for pod in parts(component))


def scrape(pod):
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:9090/metrics", timeout=30) as reply:
        return reply.read().decode()


def metric(component, series):
    """The sum over a part's replicas of a series, such as `name{label="value"}`."""
    samples = [line.rpartition(" ") for pod in parts(component) for line in scrape(pod).splitlines()]
    return sum(float(value) for name, _, value in samples if name == series)


def stored(tenant):
    """The folder of a tenant's records, on the node's volume."""
    volume = get("persistentvolumeclaim", "thimble-data", namespace=SYSTEM)["spec"]["volumeName"]
    return Path(get("persistentvolume", volume)["spec"]["local"]["path"]) / "store/v1/tenants" / tenant.id / "audit"


def await_gateway():
    eventually(lambda: run("thimble", "sessions", check=False).returncode == 0, within=120, every=0.5)


def gateway_pid():
    """The one process in the cgroup of the gateway's container."""
    (pod,) = parts("gateway")
    container, pids = pod["status"]["containerStatuses"][0]["containerID"].split("//")[1], []
    for cgroup in Path("/proc").glob("[0-9]*/cgroup"):
        with suppress(OSError):
            if container in cgroup.read_text():
                pids.append(int(cgroup.parent.name))
    (pid,) = pids
    return pid


def kill_gateway(pid):
    """Only for tests marked `alone`. Returns once Kubernetes has started it again."""
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    await_gateway()
