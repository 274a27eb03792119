"""An approval is for one exact request, once."""

from collections import Counter

import pytest
from google.protobuf.json_format import MessageToDict

from harness import SYSTEM, Api, Refused, eventually, get, kubectl, outcome, refusal, refused
from harness.asking import COUNTED, POLICY, ask, runs
from harness.trail import records
from harness.values import pick


@pytest.fixture
def tenant(new_tenant):
    return new_tenant(POLICY)


def pending(tenant):
    return [approval.id for approval in tenant.approver.ListApprovals().approvals]


def test_an_approved_request_runs_once_and_only_as_it_was_asked(tenant, box):
    asked = ask(box.Exec, **COUNTED)
    assert (ask(box.Exec, **COUNTED), pending(tenant), runs(box)) == (asked, [asked], 0)
    decided = tenant.approver.DecideApproval(id=asked, approve=True, on_behalf_of="reviewer@example.com")
    assert (decided.state, decided.decided_by) == ("Approved", "key:approver")
    assert decided.created_at.seconds <= decided.decided_at.seconds < decided.expires_at.seconds

    changes = [{"command": "tee -a runs other"}, {"stdin": b"xx"}, {"cwd": "/tmp"}, {"env": {"A": "b"}}]
    others = [ask(box.Exec, **COUNTED | change) for change in changes]
    others.append(ask(Api(box.IssueToken(agent="helper").token).Exec, **COUNTED))
    assert (len({asked, *others}), runs(box)) == (6, 0)

    assert box.Exec(**COUNTED).stdout == b"x"
    assert ask(box.Exec, **COUNTED) != asked
    assert (tenant.agent.GetApproval(id=asked).state, runs(box)) == ("Used", 1)
    assert outcome(tenant.approver.DecideApproval, id=asked, approve=True) == "APPROVAL_CLOSED"

    def uses():
        return [record for record in records(tenant, "command", at_least=1) if "approver" in record]

    credits = [pick(record, "approval", "caller", "approver", "onBehalfOf") for record in eventually(uses, every=0.3)]
    assert credits == [(asked, "key:agent", "key:approver", "reviewer@example.com")]


def test_calls_that_race_for_one_approval_run_it_once(tenant, box):
    def race():
        calls = [box.Exec(**COUNTED, future=True) for _ in range(20)]
        return Counter(Refused.of(call).metadata.get("approval") if call.exception() else "ran" for call in calls)

    ((asked, count),) = race().items()
    assert (count, pending(tenant)) == (20, [asked])
    tenant.approver.DecideApproval(id=asked, approve=True)
    outcomes = race()
    (next_one,) = pending(tenant)
    assert (outcomes, runs(box)) == ({"ran": 1, next_one: 19}, 1)


def test_a_retry_with_a_request_id_gets_the_approved_result_without_a_second_run(tenant, box):
    tenant.approver.DecideApproval(id=ask(box.Exec, **COUNTED, request_id="one"), approve=True)
    assert [box.Exec(**COUNTED, request_id="one").replayed for _ in range(2)] == [False, True]
    ask(box.Exec, **COUNTED, request_id="two")
    assert runs(box) == 1


def test_an_approval_does_not_pass_to_the_next_session_of_its_thread(tenant, box):
    asked = ask(box.Exec, **COUNTED)
    tenant.approver.DecideApproval(id=asked, approve=True, for_session=True)
    box.CloseSession()
    assert ask(tenant.open(box.thread).Exec, **COUNTED) != asked
    assert outcome(tenant.approver.GetApproval, id=asked) == "APPROVAL_NOT_FOUND"
    eventually(lambda: get("sandboxapproval", asked) is None, every=0.5)


def test_an_approval_shows_all_that_a_decision_needs(tenant, box):
    helper = Api(box.IssueToken(agent="helper").token)
    command = "tee notes/out && curl https://api.example.com/data"
    request = {"command": command, "cwd": "src", "env": {"MODE": "fast"}, "stdin": b"input"}
    error = refusal(helper.Exec, **request, options={"intent": "Fetch the data."})
    asked = error.metadata["approval"]
    assert (error.code, asked in error.message) == ("FAILED_PRECONDITION", True)
    assert pick(error.metadata, "policy", "rule", "alternative") == (tenant.id, "change", "Propose a patch.")

    approval = tenant.approver.GetApproval(id=asked)
    assert approval.expires_at.seconds - approval.created_at.seconds == pytest.approx(24 * 3600, abs=30)
    shown = {key: value for key, value in MessageToDict(approval).items() if not key.endswith("At")}
    assert "Changes are reviewed." in shown.pop("reason")
    assert [rule["rule"] for rule in shown.pop("rules")] == ["change", "fetch"]
    assert shown == {
        "id": asked,
        "tenant": tenant.id,
        "thread": box.thread,
        "state": "Pending",
        "kind": "command",
        "command": command,
        "cwd": "/workspace/src",
        "env": {"MODE": "fast"},
        "stdin": "input",
        "policy": tenant.id,
        "rule": "change",
        "alternative": "Propose a patch.",
        "files": ["/workspace/src/notes/out"],
        "hosts": ["api.example.com"],
        "caller": "key:agent",
        "agent": "helper",
        "intent": "Fetch the data.",
        "canApproveRule": True,
    }
    assert pick(get("sandboxapproval", asked)["spec"], "command", "rule") == (command, "change")


def test_an_approval_expires_whether_or_not_it_was_decided(new_tenant):
    tenant = new_tenant(POLICY | {"limits": {"approvalTimeout": "4s"}})
    box = tenant.open()
    approved = ask(box.Exec, **COUNTED)
    tenant.approver.DecideApproval(id=approved, approve=True)
    with refused("APPROVAL_CLOSED") as error:
        box.Exec(command="mkdir late", options={"approval_wait_seconds": 60}, deadline=30)
    undecided = error.metadata["approval"]
    assert [tenant.approver.GetApproval(id=id).state for id in (approved, undecided)] == ["Expired", "Expired"]
    assert outcome(tenant.approver.DecideApproval, id=undecided, approve=True) == "APPROVAL_CLOSED"
    assert ask(box.Exec, **COUNTED) != approved
    assert box.sh("ls") == ""


def test_nobody_approves_their_own_request(tenant, box):
    helper = Api(box.IssueToken(agent="helper").token)
    own, helpers = ask(box.Exec, **COUNTED), ask(helper.Exec, **COUNTED)
    for api in (tenant.agent, tenant.auditor, helper):
        assert outcome(api.DecideApproval, id=helpers, approve=True) == "ROLE_REQUIRED"

    (agent,) = (access for access in tenant.spec["access"] if access["role"] == "agent")
    tenant.set_spec(access=[*tenant.spec["access"], agent | {"role": "approver"}])
    eventually(lambda: outcome(tenant.agent.ListApprovals) == "OK")
    for asked in (own, helpers):
        assert outcome(tenant.agent.DecideApproval, id=asked, approve=True) == "SELF_APPROVAL"
    assert outcome(helper.DecideApproval, id=own, approve=True) == "ROLE_REQUIRED"
    assert (set(pending(tenant)), runs(box)) == ({own, helpers}, 0)


def test_a_caller_can_wait_for_an_approval_or_a_rejection(tenant, box):
    wait = {"options": {"approval_wait_seconds": 120}, "future": True}
    asked = ask(box.Exec, **COUNTED, options={"approval_wait_seconds": 1})
    call = box.Exec(**COUNTED, **wait)
    assert (runs(box), call.done()) == (0, False)
    tenant.approver.DecideApproval(id=asked, approve=True)
    assert (call.result(timeout=30).stdout, runs(box)) == (b"x", 1)
    # The command is on record from when it could run, or a follower that came during the wait would miss it.
    story = [each.get("event", each["kind"]) for each in records(tenant) if each.get("approval") == asked]
    assert story[-1] == "command", story

    call = box.Exec(**COUNTED, **wait)
    (asked,) = eventually(lambda: pending(tenant))
    assert tenant.approver.DecideApproval(id=asked, message="Once is enough.").state == "Rejected"
    for error in (Refused.of(call.exception(timeout=30)), refusal(box.Exec, **COUNTED)):
        assert (error.code, error.reason) == ("PERMISSION_DENIED", "APPROVAL_REJECTED")
        assert error.metadata == {"approval": asked, "message": "Once is enough."}
        assert error.message.endswith("Once is enough.")
    assert outcome(tenant.approver.DecideApproval, id=asked, approve=True) == "APPROVAL_CLOSED"
    assert (pending(tenant), runs(box)) == ([], 1)


def test_a_waiting_call_ends_with_its_session(tenant, box):
    call = box.Exec(**COUNTED, options={"approval_wait_seconds": 120}, future=True)
    eventually(lambda: pending(tenant))
    box.CloseSession()
    assert Refused.of(call.exception(timeout=60)).reason == "SESSION_NOT_FOUND"


def test_an_edit_runs_instead_and_a_deny_wins_over_any_approval(tenant, box):
    def edit(asked, command):
        return outcome(tenant.approver.DecideApproval, id=asked, approve=True, edited_command=command)

    asked = ask(box.Exec, command="mkdir asked")
    assert edit(asked, "mkdir edited; rm -r src") == "POLICY_DENIED"
    assert edit(asked, "mkdir edited") == "OK"
    assert (box.Exec(command="mkdir asked").edited_command, box.sh("ls")) == ("mkdir edited", "edited\n")

    tenant.approver.DecideApproval(id=ask(box.Exec, command="mkdir approved"), approve=True)
    assert edit(ask(box.Exec, **COUNTED), "mkdir edited-again") == "OK"
    tenant.set_policy(POLICY | {"rules": [*POLICY["rules"], {"name": "late", "verdict": "deny", "match": ["mkdir *"]}]})
    eventually(lambda: box.Check(command="mkdir approved").rule == "late")
    for request in ({"command": "mkdir approved"}, COUNTED):
        error = refusal(box.Exec, **request)
        assert (error.reason, error.metadata["rule"]) == ("POLICY_DENIED", "late")
    assert box.sh("ls") == "edited\n"


def test_only_a_named_rule_can_be_approved_for_the_session(tenant, box):
    tenant.approver.DecideApproval(id=ask(box.Exec, command="mkdir a"), approve=True, for_session=True)
    for command in ("mkdir a", "mkdir b", "mkdir -p a b c"):
        box.sh(command)
    ask(box.Exec, command="mkdir d && curl https://api.example.com")
    assert outcome(box.Exec, command="mkdir d && rm -r a") == "POLICY_DENIED"

    for command, hidden in {"touch d": [], "mkdir d; touch d": [], "$(cat name) -r a": ["remove"]}.items():
        approval = tenant.approver.GetApproval(id=ask(box.Exec, command=command))
        assert (approval.can_approve_rule, list(approval.hidden_denials)) == (False, hidden)
        error = refusal(tenant.approver.DecideApproval, id=approval.id, approve=True, for_session=True)
        assert (error.reason, error.message.split(":")[0]) == ("INVALID_ARGUMENT", "for_session")
    assert box.sh("ls") == "a\nb\nc\n"


def test_a_deletion_through_the_file_api_asks_under_coding(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open()
    box.sh("touch a b")
    approval = tenant.approver.DecideApproval(id=ask(box.Delete, path="a"), approve=True)
    assert (approval.kind, approval.rule, list(approval.files)) == ("file", "delete", ["/workspace/a"])
    ask(box.Delete, path="b")
    box.Delete(path="a")
    assert box.sh("ls") == "b\n"


@pytest.mark.alone
def test_approvals_and_tokens_survive_a_restart_of_the_gateway(tenant, box):
    token = box.IssueToken(agent="helper").token
    used = ask(box.Exec, **COUNTED)
    tenant.approver.DecideApproval(id=used, approve=True)
    box.Exec(**COUNTED)
    waiting = ask(box.Exec, **COUNTED)

    kubectl("delete", "pods", "-l", "app.kubernetes.io/component=gateway", namespace=SYSTEM)
    kubectl("rollout", "status", "deployment/thimble-gateway", namespace=SYSTEM)
    eventually(
        lambda: outcome(tenant.approver.ListApprovals, deadline=2) == outcome(box.GetSession, deadline=2) == "OK"
    )

    assert (pending(tenant), ask(box.Exec, **COUNTED), runs(box)) == ([waiting], waiting, 1)
    tenant.approver.DecideApproval(id=waiting, approve=True)
    box.Exec(**COUNTED)
    assert Api(token).Exec(command="cat runs").stdout == b"xx"
