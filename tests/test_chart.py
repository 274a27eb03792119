"""What the chart renders, and what it refuses to."""

import json

import pytest
import yaml

from harness import ROOT
from harness.install import helm

BUCKET = {"storage": {"s3": {"bucket": "audit"}}}


def template(values, **options):
    flags = ("--kube-version", "1.34.0", "--include-crds", "-f", "-")
    return helm("template", "thimble", ROOT / "charts" / "thimble", *flags, input=json.dumps(values), **options)


def render(values):
    items = filter(None, yaml.load_all(template(values).stdout, yaml.CSafeLoader))
    return {(item["kind"], item["metadata"]["name"]): item for item in items}


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ({"gateway": {"replicas": 2}}, "would split the stored data"),
        ({"storage": {"s3": {"bucket": "a"}, "volume": {"existingClaim": "b"}}}, "there is one store"),
        ({"tls": {"existingSecret": "a", "certManagerIssuer": {"name": "b"}}}, "not both"),
        ({"sandboxes": {"namespaces": ["thimble-system"]}}, "holds its keys"),
        ({"approvals": {"webhook": {"url": "https://hooks.example.com"}}}, "announcements are signed"),
        ({"defaultTemplate": {"enabled": False}}, "demoTenant.enabled needs"),
        ({"oidc": {"issuers": [{"name": "a", "url": "http://id.example.com"}]}}, "/oidc/issuers/0/url"),
        ({"storage": {"retention": {"audit": "forever"}}}, "/storage/retention/audit"),
        ({"gateway": {"replica": 2}}, "replica"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_reason(values, why):
    done = template(values, check=False)
    assert (done.returncode, why in done.stderr) == (1, True), done.stderr


def test_it_renders_the_same_every_time():
    assert template({}).stdout == template({}).stdout


def test_definitions_and_stored_data_are_marked_against_pruning():
    marks = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false"}
    rendered = render({})
    kept = {key for key, item in rendered.items() if marks.items() <= item["metadata"].get("annotations", {}).items()}
    plurals = ("commandpolicies", "sandboxapprovals", "sandboxsessions", "sandboxtemplates", "sandboxtenants")
    definitions = {("CustomResourceDefinition", f"{plural}.thimble.dev") for plural in plurals}
    assert kept == definitions | {("Namespace", "thimble-sandboxes"), ("PersistentVolumeClaim", "thimble-data")}


def test_a_bucket_allows_replicas_and_workload_identity():
    role = {"example.com/role": "thimble"}
    rendered = render(BUCKET | {"gateway": {"replicas": 3, "serviceAccountAnnotations": role}})
    (container,) = rendered["Deployment", "thimble-gateway"]["spec"]["template"]["spec"]["containers"]
    assert "envFrom" not in container
    assert rendered["ServiceAccount", "thimble-gateway"]["metadata"]["annotations"] == role
    assert {key for key in rendered if key[0] in ("PodDisruptionBudget", "PersistentVolumeClaim")} == {
        ("PodDisruptionBudget", f"thimble-{part}") for part in ("operator", "gateway", "egress")
    }


def test_cert_manager_fills_the_secret_that_the_gateway_serves():
    issuer = {"name": "corp", "kind": "ClusterIssuer"}
    rendered = render({"tls": {"certManagerIssuer": issuer, "extraNames": ["thimble.example.com"]}})
    (container,) = rendered["Deployment", "thimble-gateway"]["spec"]["template"]["spec"]["containers"]
    spec = rendered["Certificate", "thimble-gateway"]["spec"]
    assert (spec["issuerRef"], spec["dnsNames"]) == (issuer, ["thimble.example.com"])
    assert f"--serving-secret={spec['secretName']}" in container["args"]
