"""Real Deep Agents graphs on the backend, driven by a scripted model."""

import asyncio
import re

import pytest
from deepagents import create_deep_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from harness import eventually
from harness.scripted import Scripted, call, tool_results
from harness.sdk import POLICY, Relay, client
from thimble.deepagents import ThimbleBackend


class Chat:
    """One thread of a graph. With `restarts`, a new backend serves each step, as another replica would."""

    def __init__(self, tenant, *turns, is_async=False, restarts=False):
        self.tenant, self.is_async, self.restarts = tenant, is_async, restarts
        self.model, self.saver, self.graph = Scripted(scripts={"Go.": turns}), InMemorySaver(), None

    def send(self, input, thread="chat"):
        if self.restarts or not self.graph:
            backend = ThimbleBackend(client(self.tenant), approver=client(self.tenant, "approver"))

            @tool
            def execute_each(commands: list[str]) -> str:
                """Makes several calls in one task of the graph."""
                return " ".join(str(backend.execute(command).exit_code) for command in commands)

            self.graph = create_deep_agent(self.model, [execute_each], backend=backend, checkpointer=self.saver)
        config = {"configurable": {"thread_id": thread}}
        return asyncio.run(self.graph.ainvoke(input, config)) if self.is_async else self.graph.invoke(input, config)

    def start(self, thread="chat"):
        return self.send({"messages": "Go."}, thread)

    def decide(self, **decision):
        return self.send(Command(resume={"decisions": [decision]}))

    def files(self, thread="chat"):
        return self.tenant.agent.Exec(thread=thread, command="ls").stdout.decode().split()


def edit(command):
    return {"type": "edit", "edited_action": {"name": "execute", "args": {"command": command}}}


@pytest.mark.parametrize(("is_async", "restarts"), [(False, False), (True, True)], ids=["sync", "async-restarted"])
def test_an_ask_interrupts_and_a_resume_approves_edits_or_rejects(new_tenant, is_async, restarts):
    tenant = new_tenant(POLICY)
    turns = [call("execute", command=f"touch {name}") for name in "abcdef"]
    chat = Chat(tenant, *turns, is_async=is_async, restarts=restarts)

    (asked,) = chat.start()["__interrupt__"]
    approval = asked.value.pop("approval")
    description = f"{approval['policy']}/touching: {approval['reason']}"
    assert asked.value == {
        "action_requests": [{"name": "execute", "args": {"command": "touch a"}, "description": description}],
        "review_configs": [{"action_name": "execute", "allowed_decisions": ["approve", "edit", "reject", "respond"]}],
    }
    assert (approval["command"], approval["rule"], approval["thread"]) == ("touch a", "touching", "chat")
    assert chat.files() == []

    chat.decide(type="approve", on_behalf_of="on-call")
    chat.decide(**edit("touch edited"))
    chat.decide(type="reject", message="Not c.")
    chat.decide(type="respond", message="Use e instead.")
    chat.decide(**edit("git push"))
    state = chat.send(Command(resume="yes"))

    assert "__interrupt__" not in state
    assert chat.files() == ["a", "edited"]
    expected = ["exit code 0", "ran this instead: touch edited", "Not c.", "Use e instead.", "POLICY_DENIED", "Nothing"]
    assert [text for text, result in zip(expected, tool_results(state), strict=True) if text not in result] == []
    approvals = client(tenant, "approver").approvals(all=True)
    assert sorted((each.command, each.state, each.on_behalf_of) for each in approvals) == [
        ("touch a", "Used", "on-call"),
        ("touch b", "Used", ""),
        ("touch c", "Rejected", ""),
        ("touch d", "Rejected", ""),
        ("touch e", "Pending", ""),
        ("touch f", "Pending", ""),
    ]


def relax(tenant):
    tenant.set_policy({"extends": "open"})
    eventually(lambda: all(tenant.agent.Check(thread="chat", command="touch z").rule == "" for _ in range(5)))


def questions(state):
    return {each.value["approval"]["command"]: each for each in state["__interrupt__"]}


@pytest.mark.parametrize(("is_async", "restarts"), [(False, False), (False, True), (True, True)])
def test_each_parallel_call_gets_its_own_decision_which_outlasts_a_relaxed_policy(new_tenant, is_async, restarts):
    tenant = new_tenant(POLICY)
    turn = [each for name in "abc" for each in call("execute", command=f"touch {name}")]
    chat = Chat(tenant, turn, is_async=is_async, restarts=restarts)
    asked = questions(chat.start())
    relax(tenant)
    decisions = {"touch a": {"type": "approve"}, "touch b": {"type": "reject"}, "touch c": edit("touch edited")}
    state = chat.send(Command(resume={asked[command].id: decision for command, decision in decisions.items()}))
    assert chat.files() == ["a", "edited"]
    assert "ran this instead: touch edited" in tool_results(state)[2]
    assert client(tenant).approval(asked["touch b"].value["approval"]["id"]).state == "Rejected"


def test_a_call_still_waits_for_its_answer_after_its_rule_is_granted_and_another_process_resumes(new_tenant):
    tenant = new_tenant(POLICY)
    chat = Chat(tenant, call("execute", command="touch a") + call("execute", command="touch b"), restarts=True)
    asked = questions(chat.start())
    client(tenant, "approver").approve(asked["touch a"].value["approval"]["id"], for_session=True)
    state = chat.send(Command(resume={asked["touch a"].id: {"type": "approve"}}))
    assert (chat.files(), [each.id for each in state.get("__interrupt__", [])]) == (["a"], [asked["touch b"].id])
    chat.decide(type="reject")
    assert chat.files() == ["a"]


def test_a_sub_agents_rejected_call_does_not_run_in_another_process(new_tenant):
    tenant = new_tenant(POLICY)
    chat = Chat(tenant, call("task", subagent_type="general-purpose", description="Help."), restarts=True)
    chat.model.scripts["Help."] = [call("execute", command="touch a"), call("execute", command="touch b")]
    assert list(questions(chat.start())) == ["touch a"]
    assert list(questions(chat.decide(type="approve"))) == ["touch b"]
    relax(tenant)
    assert "__interrupt__" not in chat.decide(type="reject")
    assert chat.files() == ["a"]


def test_one_calls_answer_is_not_taken_for_anothers_in_the_same_tool(new_tenant):
    tenant = new_tenant(POLICY)
    chat = Chat(tenant, call("execute_each", commands=["true", "touch a", "ln -s a b"]))
    first = questions(chat.start())["touch a"]
    client(tenant, "approver").approve(first.value["approval"]["id"], for_session=True)
    assert list(questions(chat.decide(type="approve"))) == ["ln -s a b"]
    assert tool_results(chat.decide(type="reject")) == ["0 0 126"]
    assert chat.files() == ["a"]


def test_where_two_people_disagree_the_rejection_stands(new_tenant):
    tenant = new_tenant(POLICY)
    approver = client(tenant, "approver")
    chat = Chat(tenant, *(call("execute", command=f"touch {name}") for name in "ab"))
    approver.approve(questions(chat.start())["touch a"].value["approval"]["id"])
    second = questions(chat.decide(type="reject"))["touch b"]
    assert ThimbleBackend(client(tenant), thread="chat").execute("touch a").exit_code == 126
    approver.reject(second.value["approval"]["id"], "Not b.")
    relax(tenant)
    assert "Not b." in tool_results(chat.decide(type="approve"))[1]
    assert chat.files() == []


def test_a_person_sees_every_rule_that_asked_and_can_grant_some(new_tenant):
    tenant = new_tenant(POLICY)
    chat = Chat(tenant, *(call("execute", command=f"touch {name}; ln -s {name} to-{name}") for name in "abc"))
    (asked,) = chat.start()["__interrupt__"]
    description = asked.value["action_requests"][0]["description"]
    assert sorted(re.findall(r"/(\w+): .*It makes a (\w+)", description)) == [("linking", "link"), ("touching", "file")]
    chat.decide(type="approve", for_session=True, rules=[])
    chat.decide(type="approve", for_session=True, rules=["touching"])
    assert "INVALID_ARGUMENT" in tool_results(chat.decide(**edit("echo [redacted] > d")))[2]
    grants = client(tenant, "approver").grants()
    assert [rule.rpartition("/")[2] for grant in grants for rule in grant.granted_rules] == ["touching"]
    assert chat.files() == ["a", "b", "to-a", "to-b"]


def test_one_backend_gives_each_thread_a_sandbox_where_large_results_and_deletions_work(new_tenant):
    tenant = new_tenant("coding")
    chat = Chat(
        tenant,
        call("execute", command="ls; echo x > mine; git push"),
        call("execute", command="ls; echo x > mine"),
        call("execute", command="seq 50000"),
        call("read_file", file_path="/large_tool_results/call-2-0", offset=29999, limit=1),
        call("delete", file_path="/workspace/mine"),
    )
    assert client(tenant).sessions() == []
    other, state = chat.start("other"), chat.start()
    denied, listed, large, line = tool_results(state)
    assert re.search(r"POLICY_DENIED: .*Commit locally.*exit code 126", denied, re.DOTALL)
    assert (listed, "mine" in listed) == (tool_results(other)[1], False)
    assert ("/large_tool_results/call-2-0" in large, "30000" in line) == (True, True)

    (asked,) = state["__interrupt__"]
    assert asked.value["review_configs"] == [
        {"action_name": "delete", "allowed_decisions": ["approve", "reject", "respond"]}
    ]
    chat.decide(type="approve")
    assert (chat.files(), chat.files("other")) == ([], ["mine"])


def test_saving_a_large_result_never_interrupts_as_a_resume_would_repeat_its_command(new_tenant):
    asks_at_home = {"verdict": "ask", "operations": ["write"], "paths": ["/home/sandbox/**"]}
    tenant = new_tenant({"extends": "open", "files": [asks_at_home]})
    chat = Chat(tenant, call("execute", command="mktemp -p .; seq 50000"))
    assert "__interrupt__" not in chat.start()
    assert (len(chat.files()), len(client(tenant, "approver").approvals())) == (1, 1)


def test_a_command_that_is_cancelled_before_it_starts_does_not_run_on(tenant):
    with Relay() as relay:
        backend = ThimbleBackend(client(tenant, address=relay.address), thread="t")

        async def cancel_between_retries():
            relay.is_down, before = True, relay.connections
            relay.cut()
            running = asyncio.create_task(backend.aexecute("sleep 2; echo > ran"))
            await asyncio.to_thread(eventually, lambda: relay.connections > before + 1)
            running.cancel()
            # The outage goes on until the task has ended, or the client has tried once more to connect.
            at_cancel = relay.connections
            await asyncio.to_thread(eventually, lambda: running.done() or relay.connections > at_cancel)
            relay.is_down = False
            await asyncio.wait([running])

        # The first time it is the opening that waits, and the second time the command.
        for _ in range(2):
            asyncio.run(cancel_between_retries())
            # Twice as long as the cancelled command would take to write its file.
            assert backend.execute("sleep 4; ls").output == ""


def test_a_search_that_could_not_look_everywhere_says_so(tenant):
    backend = ThimbleBackend(client(tenant), thread="t")
    backend.execute("mkdir -m 0 closed")
    assert (backend.glob("*", "/workspace").truncated, backend.grep("x", "/workspace").truncated) == (True, True)


def test_the_backend_returns_errors_and_outlives_its_sessions_and_tokens(new_tenant):
    tenant = new_tenant(POLICY)
    assert "thread_id" in ThimbleBackend(client(tenant)).execute("true").output
    backend = ThimbleBackend(client(tenant), thread="t")
    commands = [("touch a", None), ("sleep 60", 1), ("true", 10**6)]
    assert [backend.execute(command, timeout=timeout).exit_code for command, timeout in commands] == [126, 124, 125]
    assert backend.execute("printf a; printf b >&2").output == "a\nb"
    assert backend.write("/workspace/a", "\ud83d").error.startswith("INVALID_ARGUMENT")

    async def cancel():
        running = asyncio.create_task(backend.aexecute("echo > /tmp/begun; sleep 99"))
        await backend.aexecute("until [ -e /tmp/begun ]; do sleep 0.1; done")
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel())
    eventually(lambda: not any(process.running for process in backend.sandbox.processes()), within=15)

    reviewer = backend.scoped("reviewer", restrict=["readonly"], ttl="3s")
    assert reviewer.write("/workspace/a", "a").error.startswith("POLICY_DENIED")
    first = reviewer.sandbox
    eventually(lambda: reviewer.ls("/workspace").entries == [] and reviewer.sandbox is not first, every=0.5)

    tenant.agent.CloseSession(thread="t")
    assert backend.ls("/workspace").error.startswith("INCARNATION_CHANGED")
    assert backend.ls("/workspace").entries == []


def test_a_tilde_reaches_the_gateway_as_it_is(tenant):
    backend = ThimbleBackend(client(tenant), thread="t")
    backend.write("~/written", "a")
    assert [response.error for response in backend.upload_files([("~/uploaded", b"b")])] == [None]
    assert [response.content for response in backend.download_files(["~/written"])] == [b"a"]
    assert backend.execute("ls /workspace; cat /home/sandbox/written /home/sandbox/uploaded").output == "ab"
