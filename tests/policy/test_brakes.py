"""Each brake stops an agent that runs away, and lets it go on afterwards."""

import grpc
import pytest

from harness import SYSTEM, eventually, kubectl, outcome, refusal, refused
from harness.clock import outlast
from harness.parts import await_gateway, metric
from harness.trail import records

NO_PUSH = {"name": "no-push", "verdict": "deny", "match": ["git push ..."]}
RATE = {"calls": 3, "per": "6s"}


def policy(tool=None, **limits):
    tools = [{"name": "slow", "argv": ["sh", "-c", "until [ -e go ]; do sleep 0.1; done"], "verdict": "allow"}]
    tools.append({"name": "quick", "argv": ["true"], "verdict": "allow"})
    return {"extends": "open", "rules": [NO_PUSH], "tools": [tools[0] | (tool or {}), tools[1]], "limits": limits}


def reason(box):
    """Why a command is refused now, if it is."""
    found = refusal(box.sh, "true")
    return found.reason if found else None


def wait_as_told(error, at_most):
    seconds = float(error.metadata["retry_after_seconds"])
    assert 0 <= seconds <= at_most
    assert error.message.endswith(f"Try again in {seconds:.3f} seconds.")
    outlast(seconds, margin=0.01)


def trips_and_recovers(call, message, meanwhile):
    limited = eventually(lambda: refusal(call), every=0)
    assert (limited.code, limited.reason) == ("RESOURCE_EXHAUSTED", "RATE_LIMITED")
    assert limited.message.startswith(message)
    meanwhile()
    wait_as_told(limited, at_most=2)
    call()


def deny(box, times):
    for _ in range(times):
        with refused("POLICY_DENIED"):
            box.Exec(command="git push")


def test_a_sessions_rate_counts_commands_and_file_writes(new_tenant):
    tenant = new_tenant(policy(rate=RATE))
    box, sibling = tenant.open(), tenant.open()
    for call in (lambda: box.sh("true"), lambda: box.Write(path="file")):
        trips_and_recovers(call, "This session may make 3 calls per 6s.", lambda: sibling.sh("true"))


def test_the_trail_shows_a_braked_call_and_is_not_flooded(new_tenant):
    tenant = new_tenant(policy(rate={"calls": 1, "per": "1h"}))
    box = tenant.open()
    box.sh("true")
    for number in range(100):
        with refused("RATE_LIMITED"):
            box.Exec(command=f"echo {number}")
    box.CloseSession()
    eventually(lambda: "closed" in [record["event"] for record in records(tenant, "lifecycle")])
    _, first, *later = records(tenant, "command", at_least=2)
    assert (first["command"], first["error"], first.get("verdict")) == ("echo 0", "RATE_LIMITED", None)
    assert len(later) < 10


def test_a_tenants_flood_is_refused_and_another_tenant_is_served(new_tenant, box):
    flooder = new_tenant(limits={"rate": {"calls": 10, "per": "20s"}})
    own = flooder.open()
    trips_and_recovers(lambda: own.sh("true"), "This tenant may make 10 calls per 20s.", lambda: box.sh("true"))
    flood = [own.Exec(command="true", future=True) for _ in range(300)]
    assert [box.sh(f"echo {number}") for number in range(20)] == [f"{number}\n" for number in range(20)]
    assert sum(call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED for call in flood) >= 290


def test_the_rates_of_a_sub_agent_and_of_a_tool_stop_nothing_else(new_tenant):
    box = new_tenant(policy(tool={"rate": RATE})).open()
    box.Write(path="go")
    helper = box.sub_agent(limits={"calls_per_minute": 30})
    trips_and_recovers(lambda: helper.Write(path="a"), "This sub-agent may make 30 calls per 1m.", lambda: box.sh("ls"))
    slow, quick = (lambda: box.CallTool(name="slow")), (lambda: box.CallTool(name="quick"))
    trips_and_recovers(slow, "The tool slow may make 3 calls per 6s.", quick)


def test_concurrency_is_capped_for_a_sub_agent_a_tool_a_session_and_a_tenant(new_tenant):
    tenant = new_tenant(policy(tool={"concurrency": 1}, concurrency=3), limits={"concurrency": 4})
    box, sibling = tenant.open(), tenant.open()
    helper, streams = box.sub_agent(limits={"concurrency": 1}), []

    def occupy(caller):
        streams.append(caller.ExecStream(command="sleep 600"))
        next(streams[-1])

    def is_full(call, who, most):
        with refused("TOO_MANY_AT_ONCE") as error:
            call()
        assert error.message.startswith(f"{who} may have {most} calls under way at once.")
        assert error.metadata == {"retry_after_seconds": "1.000"}

    occupy(helper)
    is_full(lambda: helper.sh("true"), "This sub-agent", 1)
    tool = box.CallTool(name="slow", future=True)
    eventually(lambda: len(box.ListProcesses().processes) == 2)
    is_full(lambda: box.CallTool(name="slow"), "The tool slow", 1)
    occupy(box)
    is_full(lambda: box.Write(path="file"), "This session", 3)
    occupy(sibling)
    is_full(lambda: sibling.sh("true"), "This tenant", 4)

    for stream in streams:
        stream.cancel()
    eventually(lambda: [reason(caller) for caller in (helper, box, sibling)] == [None] * 3)
    box.Write(path="go")
    assert (tool.result().exit_code, box.CallTool(name="slow").exit_code) == (0, 0)


def is_spent(call, whose, what):
    with refused("BUDGET_SPENT") as error:
        call()
    assert error.message == f"This {whose} has used up its budget of {what}. Stop, and report where the work stands."


def test_a_sessions_budgets_hold_until_the_policy_raises_them(new_tenant):
    tenant = new_tenant(policy(budget={"commands": 3, "bytesWritten": 100}))
    box = tenant.open()
    box.sh("true")
    box.CallTool(name="quick")
    box.sub_agent().sh("true")
    is_spent(lambda: box.sh("touch ran"), "session", "3 commands")
    box.Write(path="file", content=bytes(60))
    is_spent(lambda: box.Write(path="file", content=bytes(41)), "session", "100 bytes written")
    parts = [{"thread": box.thread, "path": "file", "data": bytes(30)}, {"data": bytes(30), "done": True}]
    is_spent(lambda: box.api.Upload(parts), "session", "100 bytes written")

    tenant.set_policy(policy(budget={"runTime": "20s"}))
    eventually(lambda: reason(box) is None)
    assert box.sh("sleep 1; wc -c *") == "60 file\n"
    box.Write(path="file", content=bytes(200))
    tenant.set_policy(policy(budget={"runTime": "1s"}))
    eventually(lambda: reason(box))
    is_spent(lambda: box.sh("true"), "session", "1s of run time")
    tenant.set_policy(policy())
    eventually(lambda: reason(box) is None)


def test_a_sub_agents_budgets_outlast_its_token_until_the_backend_raises_them(box):
    for name, limit, work, what in [
        ("commands", 1, lambda agent: agent.sh("true"), "1 commands"),
        ("run_seconds", 1, lambda agent: agent.sh("sleep 1"), "1s of run time"),
        ("bytes_written", 10, lambda agent: agent.Write(path="file", content=bytes(10)), "10 bytes written"),
    ]:
        work(box.sub_agent(name, limits={name: limit}))
        again = box.sub_agent(name, limits={name: limit})
        is_spent(lambda work=work, again=again: work(again), "sub-agent", what)
        work(box.sub_agent(name, limits={name: 100}))
    assert reason(box) is None


@pytest.mark.parametrize("trouble", ["denials", "timeouts", "failures"])
def test_the_breaker_pauses_after_a_burst_and_recovers_after_its_cooling_time(new_tenant, trouble):
    tenant = new_tenant(policy(breaker={trouble: 3, "cooldown": "3s"}))
    box = tenant.open()
    cause = {
        "denials": lambda: deny(box, 1),
        "timeouts": lambda: box.Exec(command="sleep 60", timeout_seconds=0.05),
        "failures": lambda: box.Exec(command="false"),
    }[trouble]
    for _ in range(3):
        assert reason(box) is None
        cause()
    with refused("BREAKER_OPEN") as error:
        box.Write(path="file")
    assert "change your approach, or tell the user what blocks you" in error.message
    wait_as_told(error, at_most=3)
    assert box.sh("ls") == ""
    assert [record["event"] for record in records(tenant, "lifecycle")].count("paused") == 1


def test_a_sub_agent_is_paused_alone_and_an_approver_ends_a_pause(new_tenant):
    tenant = new_tenant(policy(breaker={"denials": 2, "cooldown": "1h"}))
    box = tenant.open()
    helper = box.sub_agent()
    deny(helper, 2)
    assert (reason(box), reason(helper)) == (None, "BREAKER_OPEN")
    with refused("ROLE_REQUIRED"):
        box.ResetBreaker(agent="helper")
    tenant.approver.ResetBreaker(thread=box.thread, agent="helper")
    assert reason(helper) is None

    deny(box, 2)
    assert (reason(box), reason(helper)) == ("BREAKER_OPEN", "BREAKER_OPEN")
    tenant.approver.ResetBreaker(thread=box.thread)
    assert (reason(box), reason(helper)) == (None, None)


def test_an_honest_loop_meets_no_default_brake(new_tenant):
    box = new_tenant("coding").open()
    for attempt in range(150):
        box.Write(path="code", content=str(attempt).encode())
        assert box.Exec(command="grep -qx 149 code").exit_code == int(attempt < 149)


@pytest.mark.alone
def test_budgets_and_pauses_survive_a_new_gateway(new_tenant):
    limits = {"budget": {"commands": 3, "bytesWritten": 1000}, "breaker": {"denials": 1, "cooldown": "1h"}}
    tenant = new_tenant(policy(**limits))
    box = tenant.open()
    helper = box.sub_agent()
    box.sh("true")
    box.sh("true")
    deny(helper, 1)
    # Too little to be saved at once.
    box.Write(path="file", content=bytes(5))

    kubectl("delete", "pod", "-l", "app.kubernetes.io/component=gateway", namespace=SYSTEM)
    await_gateway()
    eventually(lambda: reason(helper) == "BREAKER_OPEN")
    eventually(lambda: outcome(box.GetSession) == "OK")
    box.sh("true")
    is_spent(lambda: box.sh("true"), "session", "3 commands")
    is_spent(lambda: box.Write(path="file", content=bytes(996)), "session", "1000 bytes written")
    box.Write(path="file", content=bytes(995))


def test_a_command_far_above_its_rules_usual_is_flagged(tenant, box):
    def counts():
        measures = ("duration", "cpu", "memory", "output")
        return {name: metric("gateway", f'thimble_command_anomalies_total{{measure="{name}"}}') for name in measures}

    for _ in range(100):
        box.sh("true")
    before = counts()
    box.sh("""python -c 'import time
held = b"x" * 100_000_000
print("x" * 100_000)
while time.process_time() < 0.5: pass
time.sleep(1)'""")
    box.sh("true")
    *_, unusual, usual = (record.get("anomalies", []) for record in records(tenant, "result"))
    # On a busy machine any command can be slow.
    assert (unusual, set(usual) - {"duration"}) == (list(before), set())
    assert [name for name, count in counts().items() if count > before[name]] == unusual
