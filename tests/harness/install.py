"""The chart's values during tests, and certificates for the servers that tests start."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from harness.cluster import ROOT, SYSTEM, apply, eventually, run

STATE = Path(os.environ["KUBECONFIG"]).parent
CHART = ROOT / "charts" / "thimble"
CA, CA_KEY = STATE / "test-ca.crt", STATE / "test-ca.key"
# Pods reach a server that a test runs in its own process at this address.
NODE = "10.200.0.1"
ISSUER_PORT, WEBHOOK_PORT, OTLP_PORT = 9443, 9480, 4317
WEBHOOK_KEY = "the tests' webhook key"
NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "30")


def certificate(folder, *names):
    """Writes a certificate and key that the install trusts, for names such as DNS:api.test, and returns their paths."""
    paths = Path(folder) / "tls.crt", Path(folder) / "tls.key"
    extensions = ("-addext", f"subjectAltName={','.join(names)}", "-addext", "basicConstraints=CA:FALSE")
    signer = ("-CA", CA, "-CAkey", CA_KEY)
    run("openssl", "req", *NEW_KEY, *signer, *extensions, "-subj", "/CN=test", "-out", paths[0], "-keyout", paths[1])
    return paths


def helm(*args, **options):
    return run("helm", "-n", SYSTEM, *args, **options)


def current_values():
    return json.loads(helm("get", "values", "thimble", "-o", "json").stdout)


def upgrade(values, *flags):
    """Installs the chart with exactly these values, and returns once only its new pods are left and serve."""
    helm(
        "upgrade",
        "--install",
        "thimble",
        CHART,
        "--reset-values",
        "--wait",
        *flags,
        "-f",
        "-",
        input=json.dumps(values),
    )
    # Longer than the grace period of the parts.
    eventually(lambda: "Terminating" not in run("kubectl", "-n", SYSTEM, "get", "pods").stdout, within=150, every=0.5)
    eventually(lambda: run("thimble", "sessions", check=False).returncode == 0)


def merged(base, changes):
    both = {
        key: merged(base[key], value) for key, value in changes.items() if isinstance(base.get(key), dict) and value
    }
    return base | changes | both


@contextmanager
def reconfigured(changes):
    """Changes the chart's values for a while. Only for tests marked `alone`."""
    before = current_values()
    try:
        upgrade(merged(before, changes))
        yield
    finally:
        upgrade(before)


def prepare():
    """Points the install at the servers that tests may start, so that those tests need not disturb the cluster."""
    if not CA.exists():
        usage = ("-addext", "keyUsage=keyCertSign")
        run("openssl", "req", "-x509", *NEW_KEY, *usage, "-subj", "/CN=Test CA", "-out", CA, "-keyout", CA_KEY)
    ca = CA.read_text()
    # It has no discovery document, and its entries read tokens as Keycloak and Cognito write them.
    realm = {"url": f"https://{NODE}:{ISSUER_PORT}/realm", "jwksUrl": f"https://{NODE}:{ISSUER_PORT}/certs", "ca": ca}
    issuers = [
        {"name": "corp", "url": f"https://{NODE}:{ISSUER_PORT}", "ca": ca},
        realm | {"name": "people", "audience": ["web", "cli"], "groupsClaim": "realm_access.roles"},
        realm | {"name": "machines", "audience": "batch", "audienceClaim": "client_id"},
    ]
    wanted = {
        "egress": {"extraCa": ca},
        "oidc": {"issuers": issuers},
        "approvals": {"webhook": {"url": f"http://{NODE}:{WEBHOOK_PORT}/", "secretName": "test-webhook"}},
        "monitoring": {
            "allowFrom": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "test-scraper"}}}]
        },
        "gateway": {"allowedOrigins": ["https://app.example.com"]},
        "sandboxes": {"schedulingTimeout": "20s"},
        "tracing": {"otlpEndpoint": f"http://{NODE}:{OTLP_PORT}"},
    }
    values = current_values()
    if merged(values, wanted) != values:
        metadata = {"name": "test-webhook", "namespace": SYSTEM}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"key": WEBHOOK_KEY + "\n"}}
        apply(secret, namespace=SYSTEM)
        upgrade(merged(values, wanted))
