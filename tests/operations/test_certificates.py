"""The operator's certificates are renewed with no restart. test_replicas.py covers a Secret of one's own."""

import base64
import os

import pytest

from harness import SYSTEM, eventually, get, kubectl
from harness.parts import containers, parts, served_certificate

SECRETS = ("thimble-gateway-tls", "thimble-gateway-identity", "thimble-operator-identity", "thimble-egress-identity")


def stored(name):
    return base64.b64decode(get("secret", name, namespace=SYSTEM)["data"]["tls.crt"]).decode()


@pytest.mark.alone
def test_certificates_that_are_due_are_renewed_with_no_restart(tenant, box):
    running, before = containers(), {name: stored(name) for name in SECRETS}
    box.sh("echo kept > file")
    due = "thimble.dev/expires-at=2000-01-01T00:00:00Z"
    kubectl("annotate", "--overwrite", "secret", *SECRETS, due, namespace=SYSTEM)
    eventually(lambda: all(stored(name) != before[name] for name in SECRETS), every=2)

    eventually(lambda: served_certificate(os.environ["THIMBLE_ADDR"]) == stored("thimble-gateway-tls"), every=0.5)
    # New connections between every two parts, and from a client that has the CA from before.
    box.UpdateSession(suspend=True)
    assert tenant.cli("exec", box.thread, "--", "cat", "file").stdout == "kept\n"
    for component in ("gateway", "egress"):
        expected = stored(f"thimble-{component}-identity")
        assert {served_certificate(f"{pod['status']['podIP']}:8444") for pod in parts(component, ready=True)} == {
            expected
        }
    assert containers() == running
