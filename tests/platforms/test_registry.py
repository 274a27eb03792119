"""Thimble installed from a password-protected registry, which each new pod asks for the daemon's image."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import SYSTEM, eventually, get, kubectl, refused
from harness.install import STATE

MODE = STATE / "registry" / "mode"


@contextmanager
def registry(mode):
    MODE.write_text(mode)
    try:
        yield
    finally:
        MODE.write_text("normal")


def reasons(tenant):
    return [session.reason for session in tenant.agent.ListSessions().sessions]


def test_the_parts_run_the_image_from_the_registry():
    pods = [pod for pod in get("pods", namespace=SYSTEM) if "deletionTimestamp" not in pod["metadata"]]
    images = {status["imageID"].partition("@")[0] for pod in pods for status in pod["status"]["containerStatuses"]}
    assert images == {"203.0.113.10:5000/thimble"}


def test_an_open_outlasts_a_slow_pull(tenant):
    with registry("slow"):
        box = tenant.open()
    assert box.sh("echo up") == "up\n"
    statuses = tenant.pod_of(box.session.name)["status"]["containerStatuses"]
    assert [status["restartCount"] for status in statuses] == [0, 0]


def test_an_open_outlasts_a_registry_that_fails_at_first(tenant):
    with ThreadPoolExecutor() as pool:
        with registry("failing"):
            opening = pool.submit(tenant.open)
            eventually(lambda: reasons(tenant) == ["ImageUnavailable"], every=0.3)
        assert opening.result().sh("echo kept > file; cat file") == "kept\n"


def test_a_registry_that_stays_down_is_named_and_costs_a_suspended_session_nothing(tenant, box):
    box.sh("echo kept > file")
    box.UpdateSession(suspend=True)
    with registry("failing"), refused("SESSION_FAILED") as error:
        box.Exec(command="true")
    assert "503" in error.message
    eventually(lambda: reasons(tenant) != ["ImageUnavailable"], within=120, every=1)
    assert box.sh("cat file") == "kept\n"


def test_a_missing_password_is_named(tenant):
    secret = get("secret", "registry")
    secret["metadata"] = {"name": "registry"}
    kubectl("delete", "secret", "registry")
    try:
        with refused("SESSION_FAILED") as error:
            tenant.open()
    finally:
        kubectl("apply", "-f", "-", input=json.dumps(secret))
    assert "203.0.113.10:5000/thimble" in error.message
    assert "401 Unauthorized" in error.message
