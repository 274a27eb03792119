"""The state of Kubernetes objects, and waiting for it."""

import json

from harness.cluster import eventually, get, kubectl


def status(box):
    return get("sandboxsession", box.session.name)["status"]


def condition(item, kind="Ready"):
    """Its fields are empty until the object has it."""
    conditions = item.get("status", {}).get("conditions", [])
    absent = {"status": "", "reason": "", "message": ""}
    return next((found for found in conditions if found["type"] == kind), absent)


def await_phase(box, phase):
    def has_phase():
        assert box.GetSession().phase == phase
        return True

    eventually(has_phase, every=0.2)


def await_ready(name, kind="sandboxsession"):
    kubectl("wait", f"{kind}/{name}", "--for=condition=Ready", "--timeout=120s")
    return get(kind, name)


def await_reason(name, reason, kind="sandboxsession"):
    """Returns the object once its Ready condition has this reason, for the spec as it is now."""

    def has_reason():
        found = get(kind, name)
        status = found.get("status", {})
        assert status.get("observedGeneration") == found["metadata"]["generation"]
        assert condition(found)["reason"] == reason
        return found

    return eventually(has_reason, every=0.3)


def session_uid_of(pod):
    claim = pod["metadata"]["annotations"].get("thimble.dev/claim")
    return claim and json.loads(claim)["sessionUid"]
