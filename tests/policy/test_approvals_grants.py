"""An approval grants what its approver was shown, for as long as the approver wants."""

import json
import queue

import pytest

from harness import Api, eventually, get, kubectl, outcome, refusal, refused
from harness.asking import COUNTED, POLICY, ask, runs
from harness.parts import Container
from harness.processes import Events
from harness.trail import records
from harness.values import MIB, pick
from thimble.v1.exec_pb2 import Verdict


@pytest.fixture
def tenant(new_tenant):
    return new_tenant(POLICY)


def verdict(box, command, **fields):
    return Verdict.Name(box.Check(command=command, **fields).verdict).removeprefix("VERDICT_").lower()


def grant(tenant, box, command):
    asked = ask(box.Exec, command=command)
    tenant.approver.DecideApproval(id=asked, approve=True, for_session=True)
    return asked


def test_every_rule_that_asked_is_shown_and_recorded_and_some_of_them_can_be_granted(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open()
    error = refusal(box.Exec, command="rm x && pip install y && curl z")
    asked = error.metadata["approval"]
    shown = tenant.cli("approvals", "show", asked, role="approver").stdout
    rules = [line.split()[1] for line in shown.splitlines() if line.startswith("  rule ")]
    assert rules == ["delete", "install", "network"]
    full_names = [f"coding/{rule}" for rule in rules]
    assert error.metadata["rules"].split(",") == full_names
    assert ",".join(rules) in kubectl("get", "sbxapproval", asked).stdout

    wrong = tenant.cli("approvals", "approve", asked, "--for-session", "--rule", "push", role="approver", check=False)
    assert "coding/delete, coding/install, coding/network" in wrong.stderr
    flags = ["--for-session", "--rule", "delete", "--rule", "coding/network", "--on-behalf-of", "kim@example.com"]
    tenant.cli("approvals", "approve", asked, *flags, role="approver")
    assert [verdict(box, command) for command in ("rm a", "pip install b", "curl c")] == ["allow", "ask", "allow"]
    assert [outcome(box.Exec, command=command) for command in ("rm a", "pip install b")] == ["OK", "APPROVAL_REQUIRED"]

    (decided,) = (record for record in records(tenant, "approval") if record["event"] == "approved for the session")
    assert pick(decided, "askingRules", "grantedRules") == (full_names, ["coding/delete", "coding/network"])
    report = tenant.cli("audit", "report", box.thread, role="auditor").stdout
    assert "approved for the session key:approver for kim@example.com (coding/delete, coding/network): rm x" in report


def test_a_grant_of_one_rule_does_not_cover_what_a_second_rule_asks_about(new_tenant):
    second = {"name": "guarded", "verdict": "ask", "match": ["mkdir guarded"]}
    files = [
        {"verdict": "allow", "operations": ["read", "write"], "paths": ["/workspace/**"]},
        {"name": "notes", "verdict": "ask", "operations": ["write"], "paths": ["/workspace/notes/**"]},
        {"name": "hooks", "verdict": "ask", "operations": ["write"], "paths": ["/workspace/hooks/**"]},
    ]
    link = {"name": "link", "verdict": "allow", "match": ["ln ..."]}
    tenant = new_tenant(POLICY | {"rules": [*POLICY["rules"], second, link], "files": files})
    box = tenant.open()
    grant(tenant, box, "mkdir notes hooks")
    box.sh("mkdir notes hooks && ln -s ../hooks notes/link")
    ask(box.Exec, command="mkdir guarded")

    tenant.approver.DecideApproval(id=ask(box.Write, path="notes/a"), approve=True, for_session=True)
    assert [outcome(box.Write, path=path) for path in ("notes/b", "notes/link/run")] == ["OK", "POLICY_DENIED"]


def test_an_approval_does_not_cover_a_rule_that_was_added_after_it(tenant, box):
    asked = ask(box.Exec, **COUNTED)
    tenant.approver.DecideApproval(id=asked, approve=True)
    late = {"name": "a-late-one", "verdict": "ask", "match": ["tee -a ..."]}
    tenant.set_policy(POLICY | {"rules": [*POLICY["rules"], late]})
    eventually(lambda: box.Check(command="tee -a other").rule == "a-late-one")
    assert ask(box.Exec, **COUNTED) != asked


def test_grants_are_listed_and_taken_back(tenant, box):
    def approvals(*args):
        return tenant.cli("approvals", *args, role="approver").stdout

    both = grant(tenant, box, "mkdir a || curl b")
    assert approvals("grants").splitlines()[1].split()[:2] == [both, box.thread]
    approvals("revoke", both, "--rule", "fetch")
    (listed,) = json.loads(approvals("grants", "-o", "json"))["approvals"]
    assert listed["grantedRules"] == [f"{tenant.id}/change"]
    assert [verdict(box, command) for command in ("mkdir c", "curl d")] == ["allow", "ask"]

    assert outcome(tenant.agent.RevokeApproval, id=both) == "ROLE_REQUIRED"
    approvals("revoke", both, "--on-behalf-of", "kim@example.com")
    assert list(tenant.approver.ListGrants().approvals) == []
    assert outcome(box.Exec, command="mkdir a || curl b") == "APPROVAL_REJECTED"
    ask(box.Exec, command="mkdir c")
    assert outcome(tenant.approver.RevokeApproval, id=both) == "APPROVAL_CLOSED"
    revoked = [record for record in records(tenant, "approval") if record["event"] == "revoked"]
    assert [pick(record, "grantedRules", "onBehalfOf") for record in revoked] == [
        ([f"{tenant.id}/fetch"], None),
        ([f"{tenant.id}/change"], "kim@example.com"),
    ]


def test_a_grant_ends_when_its_object_is_set_to_rejected(tenant, box):
    granted = grant(tenant, box, "mkdir a")
    box.sh("mkdir b")
    patch = json.dumps({"status": {"state": "Rejected"}})
    kubectl("patch", "sandboxapproval", granted, "--subresource=status", "--type=merge", "-p", patch)
    eventually(lambda: outcome(box.Exec, command="mkdir c") == "APPROVAL_REQUIRED", within=10)


def test_check_gives_the_verdict_that_exec_would_and_uses_nothing_up(tenant, box):
    asked = ask(box.Exec, **COUNTED)
    assert (verdict(box, **COUNTED), box.Check(**COUNTED).approval) == ("ask", asked)
    tenant.approver.DecideApproval(id=asked, approve=True)
    assert [verdict(box, **COUNTED), verdict(box, **COUNTED), verdict(box, "tee other")] == ["allow", "allow", "ask"]
    box.Exec(**COUNTED)
    assert verdict(box, **COUNTED) == "ask"
    tenant.approver.DecideApproval(id=ask(box.Exec, **COUNTED))
    assert (verdict(box, **COUNTED), outcome(box.Exec, **COUNTED)) == ("deny", "APPROVAL_REJECTED")
    grant(tenant, box, "mkdir a")
    assert [verdict(box, command) for command in ("mkdir b", "mkdir b; curl c")] == ["allow", "ask"]


def test_a_sub_agents_tokens_are_revoked_and_new_ones_work(tenant, box):
    def issue(agent):
        return Api(box.IssueToken(agent=agent).token)

    def outcomes(*tokens):
        return [outcome(token.Exec, command="ls") for token in tokens]

    first, second, other = issue("helper"), issue("helper"), issue("other")
    assert outcome(other.RevokeTokens, agent="helper") == "OUT_OF_SCOPE"
    tenant.cli("revoke-tokens", box.thread, "--agent", "helper")
    renewed = issue("helper")
    assert outcomes(first, second, other, renewed) == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK", "OK"]
    tenant.cli("revoke-tokens", box.thread, "--all", role="approver")
    assert outcomes(other, renewed, issue("other")) == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]
    assert sum(record["event"] == "tokens revoked" for record in records(tenant, "lifecycle")) == 2


def test_a_call_that_is_refused_for_another_cause_leaves_its_approval_unused(new_tenant):
    tenant = new_tenant(POLICY | {"limits": {"budget": {"commands": 1}}})
    box = tenant.open()
    asked = ask(box.Exec, **COUNTED)
    tenant.approver.DecideApproval(id=asked, approve=True)
    box.sh("ls")
    assert outcome(box.Exec, **COUNTED, options={"incarnation": "other"}) == "INCARNATION_CHANGED"
    assert outcome(box.Exec, **COUNTED) == "BUDGET_SPENT"
    assert get("sandboxapproval", asked)["status"]["state"] == "Approved"
    tenant.set_policy(POLICY)
    eventually(lambda: outcome(box.Exec, command="ls") == "OK")
    assert (box.Exec(**COUNTED).stdout, runs(box)) == (b"x", 1)


def test_a_call_that_waits_for_a_save_is_judged_as_things_stand_after_the_resume(new_tenant):
    allowing = {"default": "allow", "shell": "analyze"}
    tenant = new_tenant(allowing)
    box = tenant.open()
    # A suspension ends the commands and then waits for this upload. Meanwhile the pod takes no new call.
    parts = queue.SimpleQueue()
    parts.put({"thread": box.thread, "path": "held", "data": b"n" * MIB})
    upload = box.api.Upload(iter(parts.get, None), future=True)
    eventually(Container.daemon(tenant, box).staged_bytes)
    sleeper = Events(box.ExecStream(command="sleep 600"))
    suspension = box.UpdateSession(suspend=True, future=True)
    assert sleeper.finish().result.cancelled

    call = box.Exec(command="touch ran", future=True)
    eventually(lambda: any(record["command"] == "touch ran" for record in records(tenant, "command")))
    tenant.set_policy(allowing | {"rules": [{"name": "late", "verdict": "deny", "match": ["touch ..."]}]})
    eventually(lambda: verdict(box, "touch ran") == "deny")
    parts.put({"done": True})
    parts.put(None)
    upload.result()
    suspension.result()
    with refused("SESSION_NOT_READY") as error:
        call.result()
    assert (error.metadata["retry"], box.sh("ls")) == ("always", "held\n")
