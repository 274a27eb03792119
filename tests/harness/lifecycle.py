"""Looks at sessions, pods and Thimble's own parts as they change."""

import json
import ssl
import subprocess
import threading
from contextlib import contextmanager

import grpc

from harness.api import Refused
from harness.cluster import SANDBOXES, SYSTEM, eventually, get, kubectl

# Names, types, modes, link targets and contents of all that a sandbox keeps.
INVENTORY = (
    "cd / && find workspace $HOME -mindepth 1 -printf '%p %y %m %l\\n' | sort"
    " && find workspace $HOME -type f -exec sha256sum {} + | sort"
)


def status(box):
    return get("sandboxsession", box.session.name)["status"]


def condition(item, kind="Ready"):
    """The reason and message of an object's condition, once it has one."""
    conditions = item.get("status", {}).get("conditions", [])
    return next(((found["reason"], found["message"]) for found in conditions if found["type"] == kind), ("", ""))


def await_phase(box, phase):
    def has_phase():
        assert box.GetSession().phase == phase
        return True

    eventually(has_phase, every=0.2)


def records(auditor, **query):
    found, token = [], ""
    while True:
        page = auditor.ListRecords(page_size=1000, page_token=token, **query)
        found += [json.loads(record.json) for record in page.records]
        if not (token := page.next_page_token):
            return found


def is_ready(pod):
    conditions = {found["type"]: found["status"] for found in pod["status"].get("conditions", [])}
    return "deletionTimestamp" not in pod["metadata"] and conditions.get("Ready") == "True"


def parts(component=None):
    """The pods of a part, or of all parts, that are ready."""
    selector = f"app.kubernetes.io/component{f'={component}' if component else ''}"
    return [pod for pod in get("pods", selector=selector, namespace=SYSTEM) if is_ready(pod)]


def leader():
    holder = get("lease", "thimble-operator", namespace=SYSTEM)["spec"].get("holderIdentity")
    return next((pod for pod in parts("operator") if pod["metadata"]["name"] == holder), None)


@contextmanager
def watching(kind, selector=""):
    """Yields a list of (event, object), which grows in the order in which the API server made the changes."""
    argv = ["kubectl", "-n", SANDBOXES, "get", kind, "-l", selector, "--watch", "--output-watch-events", "-o", "json"]
    events = []

    def read(stream):
        for line in stream:
            event = json.loads(line)
            events.append((event["type"], event["object"]))

    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=read, args=[process.stdout])
        reader.start()
        try:
            yield events
            assert process.poll() is None, "the watch ended early"
        finally:
            process.kill()
            reader.join()


def moments(events):
    """After each event, the objects that exist and are not being deleted."""
    live = {}
    for event, item in list(events):
        live[item["metadata"]["uid"]] = item
        if event == "DELETED" or "deletionTimestamp" in item["metadata"]:
            del live[item["metadata"]["uid"]]
        yield list(live.values())


def reason_of(call, **fields):
    """The reason for which a call is refused, or else its gRPC code."""
    try:
        call(**fields)
    except grpc.RpcError as error:
        refusal = Refused.of(error)
        return refusal.reason or refusal.code
    return "OK"


def service_account(tenant):
    """Gives a new service account the tenant's agent role, and returns its token."""
    tenant.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": tenant.id}})
    entry = {"role": "agent", "serviceAccount": {"namespace": SANDBOXES, "name": tenant.id}}
    tenant.set_spec(access=[*tenant.spec["access"], entry])
    return kubectl("create", "token", tenant.id, "--audience=thimble", "--duration=24h").stdout.strip()


def served_certificate(address):
    host, port = address.rsplit(":", 1)
    return ssl.get_server_certificate((host, int(port)), timeout=10)


def containers():
    """Changes when any of Thimble's parts is restarted."""
    return {status["containerID"] for pod in parts() for status in pod["status"]["containerStatuses"]}
