"""A sub-agent's token works for one session, and can only narrow."""

import pytest

from harness import Api, eventually, outcome, refusal
from harness.asking import ask
from harness.trail import records
from harness.values import pick

TOOLS = [{"name": name, "verdict": "allow", "argv": ["echo", name]} for name in ("lint", "test")]


@pytest.fixture
def tenant(new_tenant):
    return new_tenant({"extends": "coding", "tools": TOOLS})


def test_a_token_works_for_its_own_thread_and_cannot_manage_it(tenant, box):
    other = tenant.open()
    helper = box.sub_agent().api
    helper.Exec(command="touch made")
    assert helper.Exec(thread=box.thread, command="ls").stdout.decode() == box.sh("ls") == "made\n"
    assert [session.thread for session in helper.ListSessions().sessions] == [box.thread]
    assert not helper.OpenSession(thread=box.thread).created

    assert outcome(helper.Exec, thread=other.thread, command="ls") == "SESSION_NOT_FOUND"
    assert outcome(helper.OpenSession, thread="new") == "SESSION_NOT_FOUND"
    assert outcome(helper.Exec, tenant="demo", command="ls") == "TENANT_NOT_FOUND"
    for name in ("IssueToken", "UpdateSession", "CloseSession", "SetCredential", "TakeSnapshot", "RestoreSnapshot"):
        assert outcome(getattr(helper, name), thread=box.thread) == "OUT_OF_SCOPE", name
    for name in ("ListApprovals", "DecideApproval", "ResetBreaker", "ListRecords", "PurgeTenant"):
        assert outcome(getattr(helper, name)) == "ROLE_REQUIRED", name
    assert pick(records(tenant, "command", at_least=1)[0], "command", "caller", "agent") == (
        "touch made",
        "key:agent",
        "helper",
    )


def test_a_token_narrows_policies_operations_and_tools(tenant, box):
    box.sh("touch a")

    def allowed(api):
        outcomes = {
            "ls": outcome(api.Exec, command="ls"),
            "touch": outcome(api.Exec, command="touch a"),
            "push": outcome(api.Exec, command="git push"),
            "read": outcome(api.Read, path="a"),
            "write": outcome(api.Write, path="a"),
            **{name: outcome(api.CallTool, name=name) for name in ("lint", "test")},
        }
        assert set(outcomes.values()) <= {"OK", "POLICY_DENIED", "OUT_OF_SCOPE"}
        return " ".join(name for name, result in outcomes.items() if result == "OK")

    cases = [
        ({}, "ls touch read write lint test"),
        ({"restrict": ["open"]}, "ls touch read write lint test"),
        ({"restrict": ["readonly"]}, "ls read lint test"),
        ({"restrict": ["none"]}, ""),
        ({"operations": ["OPERATION_EXEC"]}, "ls touch"),
        ({"operations": ["OPERATION_READ_FILES"]}, "read"),
        ({"operations": ["OPERATION_WRITE_FILES", "OPERATION_TOOLS"]}, "write lint test"),
        ({"tools": ["lint"]}, "lint"),
    ]
    assert [(scope, allowed(box.sub_agent(**scope).api)) for scope, _ in cases] == cases
    assert [tool.name for tool in box.sub_agent(tools=["lint"]).api.ListTools().tools] == ["lint"]
    flags = ("--agent", "reader", "--restrict", "readonly", "--operation", "exec,read-files")
    assert allowed(Api(tenant.cli("token", box.thread, *flags).stdout.strip())) == "ls read"

    earlier = box.sub_agent().api
    box.UpdateSession(restrict=["none"])
    assert allowed(earlier) == ""

    for field, value in {"agent": "", "ttl": "25h", "restrict": ["absent"], "tools": ["absent"]}.items():
        error = refusal(box.IssueToken, **{"agent": "helper", field: value})
        assert (error.reason, error.message.split(":")[0]) == ("INVALID_ARGUMENT", field)


def test_a_token_has_limits_of_its_own_and_raises_none(box):
    hasty = box.sub_agent("hasty", limits={"timeout_seconds": 0.5}).api
    assert hasty.Exec(command="sleep 600").timed_out
    assert outcome(hasty.Exec, command="ls", timeout_seconds=5) == "INVALID_ARGUMENT"
    patient = box.sub_agent("patient", limits={"timeout_seconds": 86400}).api
    assert outcome(patient.Exec, command="ls", timeout_seconds=7200) == "INVALID_ARGUMENT"

    for limit, reason in {"commands": "BUDGET_SPENT", "calls_per_minute": "RATE_LIMITED"}.items():
        api = box.sub_agent(limit, limits={limit: 2}).api
        assert [outcome(api.Exec, command="ls") for _ in range(3)] == ["OK", "OK", reason]
    writer = box.sub_agent("writer", limits={"bytes_written": 10}).api
    assert [outcome(writer.Write, path="a", content=bytes(6)) for _ in range(2)] == ["OK", "BUDGET_SPENT"]
    single = box.sub_agent("single", limits={"concurrency": 1}).api
    running = single.ExecStream(command="sleep 600")
    next(running)
    assert outcome(single.Exec, command="ls") == "TOO_MANY_AT_ONCE"
    assert box.sh("ls") == "a\n"
    running.cancel()


def test_a_sub_agent_sees_only_its_own_processes_and_approvals(box):
    first, second = box.sub_agent("first").api, box.sub_agent("second").api
    process, backends = first.StartProcess(command="sleep 600").id, box.StartProcess(command="sleep 600").id
    assert [found.id for found in first.ListProcesses().processes] == [process]
    assert {found.id: found.agent for found in box.ListProcesses().processes} == {process: "first", backends: ""}
    for foreign in (process, backends):
        assert outcome(second.ControlProcess, process_id=foreign, control={"cancel": True}) == "PROCESS_NOT_FOUND"
        assert outcome(second.AttachProcess, process_id=foreign) == "PROCESS_NOT_FOUND"
    asked = ask(first.Exec, command="rm a")
    assert [outcome(api.GetApproval, id=asked) for api in (first, second)] == ["OK", "APPROVAL_NOT_FOUND"]


def test_a_token_dies_with_its_session_and_with_its_issuers_access(tenant, box):
    token = box.IssueToken(agent="helper").token
    altered = token[:-10] + ("A" if token[-10] != "A" else "B") + token[-9:]
    assert outcome(Api(altered).GetSession) == "UNAUTHENTICATED"
    helper = Api(token)
    assert outcome(helper.Exec, command="ls") == "OK"
    box.CloseSession()
    box = tenant.open(box.thread)
    assert outcome(helper.Exec, command="ls") == outcome(helper.OpenSession, thread=box.thread) == "SESSION_NOT_FOUND"

    helper = box.sub_agent().api
    assert outcome(helper.Exec, command="ls") == "OK"
    tenant.set_spec(access=[access for access in tenant.spec["access"] if access["role"] != "agent"])
    eventually(lambda: outcome(helper.Exec, command="ls") == "TENANT_NOT_FOUND")
