"""What came of calls and objects, as values that a test can compare."""

import json

import grpc

from harness.api import Refused
from harness.cluster import eventually, get, kubectl


def refusal(call, *args, **fields):
    """The call's refusal, which is empty if it succeeded. A stream is read up to its first message."""
    try:
        reply = call(*args, **fields)
        if hasattr(reply, "__next__"):
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        return Refused.of(error)
    return Refused()


def outcome(call, *args, **fields):
    """OK, or the reason for which the call was refused."""
    refused = refusal(call, *args, **fields)
    return refused.reason or refused.code or "OK"


def await_ready(name, kind="sandboxsession"):
    kubectl("wait", f"{kind}/{name}", "--for=condition=Ready", "--timeout=120s")
    return get(kind, name)


def await_reason(name, reason, kind="sandboxsession"):
    """Returns the object once its Ready condition has this reason, for the spec as it is now."""

    def has_reason():
        found = get(kind, name)
        status = found.get("status", {})
        assert status.get("observedGeneration") == found["metadata"]["generation"]
        assert ready(found)["reason"] == reason
        return found

    return eventually(has_reason, every=0.3)


def ready(item):
    (condition,) = (condition for condition in item["status"]["conditions"] if condition["type"] == "Ready")
    return condition


def records(tenant, kind, count):
    """The tenant's audit records of a kind, once there are this many."""

    def arrived():
        found = tenant.auditor.ListRecords(page_size=1000).records
        found = [json.loads(record.json) for record in found if record.kind == kind]
        assert len(found) >= count, found
        return found

    return eventually(arrived, every=0.3)


def pick(mapping, *keys):
    return tuple(mapping.get(key) for key in keys)
