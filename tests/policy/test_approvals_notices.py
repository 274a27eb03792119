"""How approvers hear of requests: a watch, the webhook and the CLI."""

import hashlib
import hmac
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, get, install, kubectl
from harness.asking import COUNTED, POLICY, ask
from harness.values import pick
from harness.webhook import webhook


@pytest.fixture
def tenant(new_tenant):
    return new_tenant(POLICY)


def test_a_watch_gives_what_is_pending_and_then_each_change(tenant, box):
    tenant.approver.DecideApproval(id=ask(box.Exec, command="mkdir rejected"))
    first = ask(box.Exec, **COUNTED)
    news = ((approval.id, approval.state) for approval in tenant.approver.WatchApprovals(deadline=60))
    assert next(news) == (first, "Pending")
    second = ask(box.Exec, command="mkdir second")
    assert next(news) == (second, "Pending")
    tenant.approver.DecideApproval(id=first, approve=True)
    assert next(news) == (first, "Approved")
    box.Exec(**COUNTED)
    assert next(news) == (first, "Used")

    def states(**filters):
        return sorted(approval.state for approval in tenant.approver.ListApprovals(**filters).approvals)

    assert (states(), states(all=True), states(thread="another")) == (["Pending"], ["Pending", "Rejected", "Used"], [])


def test_the_webhook_is_signed_and_retried_ever_later_until_it_is_taken(tenant, box):
    with webhook(tenant, (429, {"retry-after": "2"}), (503, {})) as deliveries:
        asked = ask(box.Exec, **COUNTED)
        eventually(lambda: get("sandboxapproval", asked).get("status", {}).get("announced"), every=0.5)
    assert len(deliveries) == 3
    first, second, third = (moment for _, _, moment in deliveries)
    assert second - first >= 2
    assert third - second >= 1.5
    for signature, body, _ in deliveries:
        parts = dict(part.split("=") for part in signature.split(","))
        signed = parts["t"].encode() + b"." + body
        assert parts["v1"] == hmac.new(install.WEBHOOK_KEY.encode(), signed, hashlib.sha256).hexdigest()
        assert int(parts["t"]) == pytest.approx(time.time(), abs=90)
        notice = json.loads(body)
        assert pick(notice, "event", "id") == ("approval.pending", asked)
        assert pick(notice["approval"], "thread", "command", "rule") == (box.thread, "tee -a runs", "change")


def test_an_answer_of_410_ends_the_posts_of_that_approval_alone(tenant, box):
    def announced(command):
        asked = ask(box.Exec, command=command)
        eventually(lambda: get("sandboxapproval", asked).get("status", {}).get("announced"), every=0.5)
        return asked

    with webhook(tenant, (410, {})) as deliveries:
        asked = [announced("mkdir gone"), announced("mkdir taken")]
    assert [json.loads(body)["id"] for _, body, _ in deliveries] == asked
    assert get("sandboxapproval", asked[0])["status"]["state"] == "Pending"


def test_an_approver_watches_approves_edits_and_rejects_with_the_cli(tenant, box):
    def decide(command, verb, *flags):
        """Runs a command that waits, decides on it, and returns how it ended."""
        call = pool.submit(tenant.cli, "exec", box.thread, "--wait", "1m", "-c", command, check=False)
        asked = next(item for item in map(json.loads, watch.stdout) if item["state"] == "Pending")
        assert asked["command"] == command
        tenant.cli("approvals", verb, asked["id"], *flags, role="approver")
        done = call.result()
        return done.returncode, done.stderr

    watching = tenant.spawn("approvals", "watch", "-o", "json", role="approver", stdout=subprocess.PIPE)
    with watching as watch, ThreadPoolExecutor() as pool:
        assert decide("mkdir a", "approve", "--on-behalf-of", "reviewer@example.com") == (0, "")
        code, stderr = decide("mkdir b", "approve", "--edit", "mkdir edited")
        assert (code, "mkdir edited" in stderr) == (0, True)
        code, stderr = decide("mkdir c", "reject", "-m", "Not that one.")
        assert (code, stderr.endswith("Not that one.\n")) == (126, True)
        assert decide("mkdir d", "approve", "--for-session") == (0, "")
    assert box.sh("mkdir e; ls") == "a\nd\ne\nedited\n"
    listed = json.loads(tenant.cli("approvals", "list", "--all", "-o", "json", role="approver").stdout)["approvals"]
    assert sorted(pick(item, "command", "state", "onBehalfOf", "forSession") for item in listed) == [
        ("mkdir a", "Used", "reviewer@example.com", False),
        ("mkdir b", "Used", "", False),
        ("mkdir c", "Rejected", "", False),
        ("mkdir d", "Used", "", True),
    ]


def test_control_and_bidirectional_characters_are_made_visible(tenant):
    hidden = "\x1b[2K\r\x08\x9b\u202e\u2066\u200b"
    box = tenant.open(f"thread{hidden}")
    request = {"argv": ["mkdir", f"a{hidden}"], "cwd": hidden, "env": {"A": hidden}, "stdin": hidden.encode()}
    asked = ask(box.Exec, **request, options={"intent": f"{hidden}\n  rule        harmless"})

    def approvals(*args):
        return tenant.cli("approvals", *args, role="approver", text=False).stdout.decode()

    shown, as_json = approvals("list"), approvals("show", asked, "-o", "json")
    table = kubectl("get", "sandboxapproval", asked, "-o", "jsonpath={.spec.summary}", text=False).stdout.decode()
    refusal = tenant.cli("exec", box.thread, "--", "rm", hidden, check=False, text=False).stderr.decode()
    for text in (shown, as_json, table, refusal, approvals("reject", asked, "-m", hidden)):
        assert text.replace("\n", "").isprintable(), text
    assert r"\u{1b}[2K\r\u{8}\u{9b}\u{202e}\u{2066}\u{200b}" in shown
    assert [line.split() for line in shown.splitlines() if line.startswith("  rule")] == [["rule", "change"]]
    assert json.loads(as_json)["stdin"] == hidden
