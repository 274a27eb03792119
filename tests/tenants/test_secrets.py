"""Secrets stay out of records, logs, objects and announcements, and redaction hides nothing that runs."""

import json
import secrets

import pytest

from harness import SYSTEM, eventually, get, kubectl, outcome, refusal, unique
from harness.asking import ask
from harness.parts import logs, parts
from harness.trail import records
from harness.webhook import webhook


@pytest.fixture
def tenant(new_tenant):
    return new_tenant("coding")


@pytest.fixture
def secret():
    return f"s{secrets.token_hex(8)}"


def test_the_value_of_a_variable_or_of_stdin_is_in_no_record_or_log_of_a_refusal(tenant, box, secret):
    commands = ['curl -H "X: $K" a.test', 'git push "$K"', 'echo > "/etc/$K"', 'rm "$K/a"']
    refusals = [refusal(box.Exec, command=command, env={"K": secret}) for command in commands]
    refusals.append(refusal(box.Exec, command="bash", stdin=f"git push {secret}".encode()))
    assert all(refusals)
    trail = records(tenant, "command", at_least=5)
    assert all("coding" in record["message"] for record in trail)
    eventually(lambda: logs("gateway").count(box.thread) >= 5, every=0.5)
    assert secret not in json.dumps(records(tenant)) + logs("gateway")


def test_an_approvals_object_and_announcement_hold_only_what_chooses_the_code(tenant, box, secret):
    token = f"ghp_{secrets.token_hex(18)}"
    env = {"K": secret, "API_TOKEN": f"{secret}2", "LD_PRELOAD": "/tmp/evil.so"}
    request = {"command": f'curl -d @- -H "X: $K" -u me:{token} a.test', "env": env, "stdin": f"{secret}3".encode()}
    with webhook(tenant) as deliveries:
        asked = ask(box.Exec, **request)
        ((_, announcement, _),) = eventually(lambda: deliveries)
    for text in (announcement.decode(), json.dumps(get("sandboxapproval", asked))):
        assert (secret in text, token in text, "/tmp/evil.so" in text) == (False, False, True)
    assert "me:[redacted]" in kubectl("get", "sbxapproval", asked).stdout

    shown = tenant.approver.GetApproval(id=asked)
    assert (dict(shown.env), shown.stdin) == (env | {"API_TOKEN": "[redacted]"}, f"{secret}3")
    assert token not in str(shown)
    assert outcome(tenant.agent.GetApproval, id=asked, reveal=True) == "ROLE_REQUIRED"
    revealed = json.loads(tenant.cli("approvals", "show", asked, "--reveal", "-o", "json", role="approver").stdout)
    assert (revealed["env"], token in revealed["command"]) == (env, True)
    assert [record["event"] for record in records(tenant, "approval")] == ["requested", "revealed"]


def test_an_edit_runs_with_its_secret_but_never_with_the_mark_that_hid_one(tenant, box, secret):
    asked = ask(box.Exec, command=f"A_TOKEN={secret} curl a.test")
    copied = tenant.approver.GetApproval(id=asked).command
    assert outcome(tenant.approver.DecideApproval, id=asked, approve=True, edited_command=copied) == "INVALID_ARGUMENT"
    tenant.approver.DecideApproval(id=asked, approve=True, edited_command=f"echo A_TOKEN={secret}")
    assert secret not in json.dumps(get("sandboxapproval", asked))
    assert box.sh(f"A_TOKEN={secret} curl a.test") == f"A_TOKEN={secret}\n"


def test_a_record_hides_the_usual_forms_of_a_secret_and_no_command(new_tenant, secret):
    tenant = new_tenant()
    box = tenant.open()
    hidden = ["curl -u a:{} x", """echo '"password": "{}"'""", "mysql -p{}", "SOME_KEY={} true", "true --secret {}"]
    kept = ['TOKEN="$(rm -rf src)"', "echo '-----BEGIN PRIVATE KEY-----'; rm -rf src", "env 'TOKEN='a rm -rf src b''"]
    for command in hidden + kept:
        box.Exec(command=command.format(secret))
    recorded = [record["command"] for record in records(tenant, "command", at_least=8)]
    assert recorded[:5] == [command.format("[redacted]") for command in hidden]
    assert ["rm -rf src" in command for command in recorded[5:]] == [True] * 3


def test_metrics_are_open_only_to_the_monitoring_that_the_values_name():
    namespace = unique("neighbour")
    targets = [f"{pod['status']['podIP']}:9090" for pod in parts()]
    probe = (
        f"for target in {' '.join(targets)}; do curl -so /dev/null -m 2 http://$target/metrics && echo $target; done"
    )

    def reached_from(name, labels):
        flags = ["--image=testbed.local/python:1", "--image-pull-policy=Never", f"--labels={labels}"]
        kubectl("run", name, *flags, "--command", "--", "sleep", "inf", namespace=namespace)
        kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s", namespace=namespace)
        gateway = get("service", "thimble-gateway", namespace=SYSTEM)["spec"]["clusterIP"]
        # Once this works the pod has its network, so silence on the other port shows a policy.
        connect = ["exec", name, "--", "curl", "-sk", "-m", "2", f"https://{gateway}"]
        eventually(lambda: kubectl(*connect, namespace=namespace, check=False).returncode == 0)
        return kubectl("exec", name, "--", "sh", "-c", probe, namespace=namespace, check=False).stdout.split()

    kubectl("create", "namespace", namespace)
    try:
        eventually(lambda: get("serviceaccount", "default", namespace=namespace))
        assert reached_from("other", "app=other") == []
        assert reached_from("scraper", "app=test-scraper") == targets
    finally:
        kubectl("delete", "namespace", namespace, "--wait=false")
