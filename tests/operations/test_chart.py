"""What the chart renders, and what it refuses to."""

import json

import pytest
import yaml

from harness import ROOT
from harness.install import CHART, helm

BUCKET = {"storage": {"s3": {"bucket": "audit"}}}
ISSUER = {"name": "a", "url": "https://id.example.com"}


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
        ({"storage": {"s3": {"region": "a"}}}, "storage.s3.region needs storage.s3.bucket"),
        ({"storage": {"s3": {"secretName": "a"}}}, "storage.s3.secretName needs storage.s3.bucket"),
        ({"egress": {"upstreamProxy": {"url": "http://proxy.example.com:3128", "secretName": "a"}}}, "the whole URL"),
        ({"tls": {"existingSecret": "a", "certManagerIssuer": {"name": "b"}}}, "not both"),
        ({"sandboxes": {"namespaces": ["thimble-system"]}}, "holds its keys"),
        ({"approvals": {"webhook": {"url": "https://hooks.example.com"}}}, "announcements are signed"),
        ({"defaultTemplate": {"enabled": False}}, "demoTenant.enabled needs"),
        ({"oidc": {"issuers": [{"name": "a", "url": "http://id.example.com"}]}}, "/oidc/issuers/0/url"),
        ({"oidc": {"issuers": [ISSUER | {"jwksUrl": "http://id.example.com/keys"}]}}, "/oidc/issuers/0/jwksUrl"),
        ({"oidc": {"issuers": [ISSUER | {"audience": []}]}}, "/oidc/issuers/0/audience"),
        ({"storage": {"s3": {"bucket": "a", "ca": "/etc/ca.crt"}}}, "/storage/s3/ca"),
        ({"storage": {"s3": {"checksums": True}}}, "storage.s3.checksums needs storage.s3.bucket"),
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
    names, addresses = ["thimble.example.com"], ["203.0.113.7", "2001:db8::7"]
    rendered = render({"tls": {"certManagerIssuer": issuer, "extraNames": names + addresses}})
    (container,) = rendered["Deployment", "thimble-gateway"]["spec"]["template"]["spec"]["containers"]
    spec = rendered["Certificate", "thimble-gateway"]["spec"]
    assert (spec["issuerRef"], spec["dnsNames"], spec["ipAddresses"]) == (issuer, names, addresses)
    assert f"--serving-secret={spec['secretName']}" in container["args"]


@pytest.mark.parametrize(
    ("tls", "name"),
    [
        ({}, "call thimble-gateway.thimble-system.svc:443,"),
        ({"certManagerIssuer": {"name": "a"}}, "call a.example.com,"),
    ],
)
def test_the_notes_give_a_name_that_the_certificate_has(tls, name):
    values = json.dumps({"tls": tls | {"extraNames": ["a.example.com"]}})
    done = helm("install", "notes", ROOT / "charts" / "thimble", "--dry-run=client", "-f", "-", input=values)
    assert name in done.stdout.partition("NOTES:")[2]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("ClusterIP", (None, None)), ("NodePort", ("Local", None)), ("LoadBalancer", ("Local", ["203.0.113.0/24"]))],
)
def test_a_service_for_outside_callers_keeps_the_addresses_that_allow_from_is_about(kind, expected):
    rendered = render({"gateway": {"service": {"type": kind}, "allowFrom": ["203.0.113.0/24"]}})
    spec = rendered["Service", "thimble-gateway"]["spec"]
    assert (spec.get("externalTrafficPolicy"), spec.get("loadBalancerSourceRanges")) == expected


@pytest.mark.parametrize(
    ("values", "api", "is_granted"),
    [
        ({}, "example.com/v1", False),
        ({}, "security.openshift.io/v1", True),
        ({"openshift": True}, "example.com/v1", True),
        ({"openshift": False}, "security.openshift.io/v1", False),
    ],
)
def test_on_openshift_the_parts_and_the_sandboxes_may_keep_their_user_ids(values, api, is_granted):
    flags = ("--kube-version", "1.34.0", "--api-versions", api, "-f", "-")
    text = helm("template", "thimble", CHART, *flags, input=json.dumps(values)).stdout
    roles = [item for item in yaml.load_all(text, yaml.CSafeLoader) if item and item["kind"] == "Role"]
    granting = {
        (role["metadata"]["namespace"], role["metadata"]["name"]) for role in roles if "nonroot-v2" in str(role)
    }
    parts = {("thimble-system", f"thimble-{part}") for part in ("operator", "gateway", "egress")}
    assert granting == (parts | {("thimble-sandboxes", "thimble-operator")} if is_granted else set())
