"""A policy's named commands, whose parameters are checked and never become shell text."""

import json
from functools import partial

import pytest

from harness import outcome, refusal
from harness.asking import ask
from thimble.v1.exec_pb2 import VERDICT_ALLOW, VERDICT_ASK, VERDICT_DENY

PARAMETERS = {
    "text": {"type": "string", "default": "unused"},
    "path": {"type": "string", "format": "workspace-path"},
    "level": {"type": "string", "enum": ["low", "high"]},
    "jobs": {"type": "integer", "minimum": 1, "maximum": 8},
    "tag": {"type": "string", "pattern": "^v[0-9]+$"},
}
GOOD = {"text": "hello", "path": "src/a.py", "level": "low", "jobs": 2, "tag": "v1"}
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}}
TOOLS = [
    {
        "name": "show",
        "description": "Prints each argument on a line.",
        "verdict": "allow",
        "parameters": {"type": "object", "properties": PARAMETERS},
        "argv": ["printf", r"%s\n", "{text}", "{path}", "--level={level}", "{jobs}", "{tag}"],
    },
    {"name": "make", "verdict": "ask", "parameters": NAMED, "argv": ["mkdir", "{name}"]},
    {"name": "wipe", "argv": ["rm", "-r", "a"]},
    {"name": "stall", "verdict": "allow", "argv": ["sleep", "600"], "timeout": "1s"},
    {"name": "list", "verdict": "allow", "argv": ["ls"], "rate": {"calls": 2, "per": "1h"}},
]


@pytest.fixture
def tenant(new_tenant):
    return new_tenant({"tools": TOOLS})


def call(box, tool, /, **arguments):
    return box.CallTool(name=tool, arguments_json=json.dumps(arguments))


def test_a_tool_is_listed_and_each_argument_stays_one_word(tenant, box):
    tools = {tool.name: tool for tool in box.ListTools().tools}
    assert {name: tool.verdict for name, tool in tools.items()} == {
        **dict.fromkeys(("show", "stall", "list"), VERDICT_ALLOW),
        "make": VERDICT_ASK,
        "wipe": VERDICT_DENY,
    }
    assert tools["show"].description == "Prints each argument on a line."
    schema = {"type": "object", "properties": PARAMETERS, "required": list(PARAMETERS), "additionalProperties": False}
    assert json.loads(tools["show"].parameters_json) == schema

    for text in ("two words --force", "a; touch ran", "$(touch ran) `id` $HOME *", "'\"\\", "{tag}"):
        lines = call(box, "show", **GOOD | {"text": text}).stdout.decode().splitlines()
        assert lines == [text, "src/a.py", "--level=low", "2", "v1"]
    assert call(box, "list").stdout == b""
    assert outcome(box.Exec, argv=["ls"]) == "POLICY_DENIED"

    assert tenant.cli("tools", "call", box.thread, "show", json.dumps(GOOD)).stdout.splitlines()[0] == "hello"
    assert tenant.cli("tools", "call", box.thread, "wipe", check=False).returncode == 126
    assert "Prints each argument on a line." in tenant.cli("tools", "list", box.thread).stdout


def test_arguments_that_do_not_fit_are_refused_by_name(box):
    bad = {
        "text": [7, None, ["a", "b"], "", "--force", "-", "a\0b"],
        "path": ["../etc", "/etc/passwd", "src/../../etc", "~/notes", "-rf"],
        "level": ["medium"],
        "jobs": [0, 9, 1.5, "2"],
        "tag": ["1", "v1\n--force"],
        "extra": ["anything"],
    }
    for name, values in bad.items():
        for value in values:
            error = refusal(call, box, "show", **GOOD | {name: value})
            assert (error.reason, name in error.message) == ("INVALID_ARGUMENT", True), (name, value, error)
    missing = refusal(call, box, "show", **{name: value for name, value in GOOD.items() if name != "text"})
    assert (missing.reason, '"text" is a required' in missing.message) == ("INVALID_ARGUMENT", True)
    for text in ("{", "[]", '"a"'):
        assert outcome(box.CallTool, name="show", arguments_json=text) == "INVALID_ARGUMENT"
    unknown = refusal(call, box, "shwo")
    assert (unknown.reason, "show" in unknown.message) == ("TOOL_NOT_FOUND", True)
    assert list(box.ListProcesses().processes) == []


def test_each_tool_has_its_own_verdict_timeout_and_rate(tenant, box):
    make = partial(call, box, "make")
    approval = tenant.approver.DecideApproval(id=ask(make, name="a"), approve=True)
    assert (approval.kind, approval.command, approval.rule) == ("tool", "mkdir a", "tool:make")
    ask(make, name="b")
    assert make(name="a").exit_code == 0
    ask(make, name="a")
    assert outcome(call, box, "wipe") == "POLICY_DENIED"
    assert call(box, "stall").timed_out

    assert [call(box, "list").stdout for _ in range(2)] == [b"a\n"] * 2
    limited = refusal(call, box, "list")
    assert (limited.reason, float(limited.metadata["retry_after_seconds"]) > 60) == ("RATE_LIMITED", True)
    assert outcome(call, box, "show", **GOOD) == "OK"


def test_a_restriction_narrows_tools_and_adds_none(tenant):
    extra = {"name": "extra", "verdict": "allow", "argv": ["ls"]}
    rules = [{"name": "look", "verdict": "allow", "match": ["ls"]}]
    narrow = tenant.set_policy({"rules": rules, "tools": [extra, TOOLS[2] | {"verdict": "allow"}]}, f"{tenant.id}-less")
    box = tenant.open()
    box.UpdateSession(restrict=[narrow])
    assert [tool.name for tool in box.ListTools().tools if tool.verdict != VERDICT_DENY] == ["list"]
    outcomes = [outcome(call, box, name) for name in ("list", "stall", "wipe", "extra")]
    assert outcomes == ["OK", "POLICY_DENIED", "POLICY_DENIED", "TOOL_NOT_FOUND"]
