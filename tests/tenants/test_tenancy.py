"""Who is calling, and that they see only their own tenant."""

import json

import pytest

from harness import Api, eventually, kubectl, outcome, refusal, unique
from harness.api import METHODS
from harness.clock import sleep_until
from harness.tenant import ROLES

ASKS = {"extends": "open", "rules": [{"name": "make", "verdict": "ask", "match": ["mkdir ..."]}]}

# Enough for each request to be well formed, so that it is refused for the reason under test.
FILLER = {
    "command": "true",
    "path": "mine",
    "source": "mine",
    "destination": "yours",
    "pattern": "m*",
    "port": 8000,
    "slot": "token",
    "agent": "helper",
    "name": "tool",
    "process_id": "1",
    "id": "1",
}


def attempt(api, name, **values):
    """Calls a method with those of the values for which its request has a field."""
    method, call = METHODS[name], getattr(api, name)
    request = METHODS["Exec"].input_type if name == "Interact" else method.input_type
    fields = {key: value for key, value in (FILLER | values).items() if key in request.fields_by_name}
    if method.client_streaming:
        return refusal(call, [{"start": fields} if name == "Interact" else fields], deadline=30)
    return refusal(call, deadline=30, **fields)


def token_of(account, *flags):
    return kubectl("create", "token", account, *flags).stdout.strip()


def test_tenants_with_the_same_thread_share_nothing(new_tenant):
    owner, stranger = new_tenant(ASKS), new_tenant(ASKS)
    theirs, mine = owner.open("same"), stranger.open("same")
    theirs.sh("touch theirs")
    assert mine.sh("ls") == ""
    assert owner.pod_of(theirs.session.name)["metadata"]["uid"] != stranger.pod_of(mine.session.name)["metadata"]["uid"]

    process = theirs.StartProcess(argv=["sleep", "600"]).id
    approval = refusal(theirs.Exec, command="mkdir new").metadata["approval"]
    snapshot = theirs.TakeSnapshot().id
    attempts = [
        (mine.WaitProcess, {"process_id": process}, "PROCESS_NOT_FOUND"),
        (mine.AttachProcess, {"process_id": process}, "PROCESS_NOT_FOUND"),
        (mine.ControlProcess, {"process_id": process, "control": {"cancel": True}}, "PROCESS_NOT_FOUND"),
        (stranger.agent.GetApproval, {"id": approval}, "APPROVAL_NOT_FOUND"),
        (stranger.approver.GetApproval, {"id": approval}, "APPROVAL_NOT_FOUND"),
        (stranger.approver.DecideApproval, {"id": approval, "approve": True}, "APPROVAL_NOT_FOUND"),
        (mine.RestoreSnapshot, {"id": snapshot}, "SNAPSHOT_NOT_FOUND"),
        (stranger.agent.DeleteSnapshot, {"id": snapshot}, "SNAPSHOT_NOT_FOUND"),
        (stranger.agent.ExportSnapshot, {"id": snapshot}, "SNAPSHOT_NOT_FOUND"),
        (mine.Undo, {"to": theirs.ListHistory().checkpoints[-1].id}, "CHECKPOINT_NOT_FOUND"),
        (stranger.agent.OpenSession, {"thread": "copy", "snapshot": snapshot}, "SNAPSHOT_NOT_FOUND"),
    ]
    errors = [refusal(call, deadline=30, **fields) for call, fields, _ in attempts]
    assert [(error.code, error.reason) for error in errors] == [("NOT_FOUND", reason) for *_, reason in attempts]
    assert [session.name for session in stranger.agent.ListSessions().sessions] == [mine.session.name]
    assert [*stranger.approver.ListApprovals(all=True).approvals, *stranger.agent.ListSnapshots().snapshots] == []
    assert process not in [process.id for process in mine.ListProcesses().processes]

    for role in ROLES:
        api = getattr(stranger, role)
        named = {name: attempt(api, name, tenant=owner.id, thread="same", process_id=process) for name in METHODS}
        # Nothing in the answer tells that the tenant exists.
        absent = attempt(api, "GetSession", tenant=unique("absent"), thread="same")
        assert (absent.code, named) == ("NOT_FOUND", dict.fromkeys(METHODS, absent))

    assert theirs.sh("ls") == "theirs\n"
    assert [found.id for found in theirs.ListProcesses().processes if found.running] == [process]
    assert [found.id for found in owner.approver.ListApprovals().approvals] == [approval]
    assert [found.id for found in owner.agent.ListSnapshots().snapshots] == [snapshot]
    owner.agent.DeleteSnapshot(id=snapshot)


@pytest.mark.parametrize("token", [None, "thimble_unknown"])
def test_every_method_needs_a_credential(tenant, token):
    api = Api(token)
    codes = {name: attempt(api, name, tenant=tenant.id, thread="any").code for name in METHODS}
    assert codes == dict.fromkeys(METHODS, "UNAUTHENTICATED")


def test_a_service_account_token_works_only_for_the_audience_thimble_and_while_its_account_exists(tenant):
    account, token = tenant.id, tenant.add_service_account()
    api = Api(token)
    eventually(lambda: outcome(api.ListSessions) == "OK")

    for flags in ((), ("--audience=another",)):
        error = refusal(Api(token_of(account, *flags)).ListSessions)
        assert (error.code, "audience" in error.message) == ("UNAUTHENTICATED", True)
    longer = token_of(account, "--audience=thimble", "--duration=2h")
    mismatched = ".".join([*longer.split(".")[:2], token.split(".")[2]])
    assert outcome(Api(mismatched).ListSessions) == "UNAUTHENTICATED"

    kubectl("delete", "serviceaccount", account)
    eventually(lambda: outcome(api.ListSessions) == "UNAUTHENTICATED", every=0.5)


def test_an_expired_token_is_refused(box):
    # Kubernetes issues none for less than ten minutes, so this one is a sub-agent's.
    issued = box.IssueToken(agent="brief", ttl="3s")
    api = Api(issued.token)
    assert outcome(api.GetSession) == "OK"
    sleep_until(issued.expires_at.ToNanoseconds() / 1e9)
    error = refusal(api.GetSession)
    assert (error.code, "expired" in error.message) == ("UNAUTHENTICATED", True)


def test_a_key_from_the_cli_has_its_role_alone_until_it_is_removed(tenant):
    made = json.loads(tenant.cli("key", "-o", "json").stdout)
    before = tenant.spec["access"]
    tenant.set_spec(access=[*before, {"role": "auditor", "apiKey": {"name": "new", "sha256": made["sha256"]}}])
    api = Api(made["key"])
    eventually(lambda: outcome(api.ListRecords) == "OK")
    for name in ("OpenSession", "Exec", "Read", "CloseSession", "IssueToken", "DecideApproval", "PurgeTenant"):
        assert attempt(api, name, thread="any").reason == "ROLE_REQUIRED", name
    tenant.set_spec(access=before)
    eventually(lambda: outcome(api.ListRecords) == "UNAUTHENTICATED")
