"""The example coding agent, driven by a scripted model."""

import runpy

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from harness import ROOT
from harness.scripted import Scripted, call
from harness.sdk import client

FILE, TESTS, INSTALL = "/workspace/dates.py", "python -m pytest -q", "pip install --no-index --dry-run inflect"
TEST_FILE = "/workspace/test_dates.py"
SUFFIX = '{dict(enumerate(["st", "nd", "rd"], 1)).get(day.day % 10, "th")}'.replace('"', "'")
PLAN = call("write_todos", todos=[{"content": "Fix the suffix", "status": "in_progress"}])
SCRIPT = [
    PLAN,
    call("read_file", file_path=FILE),
    call("execute", command=INSTALL),
    call("edit_file", file_path=FILE, old_string="{day.day}th", new_string="{day.day}" + SUFFIX),
    call("execute", command=TESTS),
    call("edit_file", file_path=FILE, old_string="day.day % 10", new_string="0 if 10 < day.day < 14 else day.day % 10"),
    call("execute", command=TESTS),
    call("task", subagent_type="reviewer", description="Review it."),
    call("execute", command="git commit -qam 'Fix the suffix'"),
    call("execute", command="git push"),
    "It is fixed and committed.",
]
REVIEW = [call("execute", command="git diff"), call("write_file", file_path=FILE, content="broken"), "It looks right."]


class LastPrompt(BaseCallbackHandler):
    def on_chat_model_start(self, serialized, messages, **_):
        self.results = [message.text for message in messages[0] if message.type == "tool"]


@pytest.fixture
def fix(new_tenant):
    tenant, example = new_tenant("coding"), runpy.run_path(str(ROOT / "examples" / "coding_agent" / "agent.py"))
    clients = {"client": client(tenant), "approver": client(tenant, "approver"), "auditor": client(tenant, "auditor")}

    def run(script, decide, setup=example["FIRST_COMMIT"], **options):
        example["fix"].__globals__["FIRST_COMMIT"] = setup
        seen = LastPrompt()
        model = Scripted(scripts={example["TASK"]: script, "Review it.": REVIEW}, callbacks=[seen])
        outcome = example["fix"](model, decide, **clients, **options)
        assert clients["client"].sessions() == []
        return outcome, seen.results

    return run


def section(report, title):
    (text,) = (part for part in report.split("\n\n") if part.startswith(f"{title}:"))
    return [line.strip() for line in text.splitlines()[1:]]


def test_the_agent_repairs_the_code_within_its_policy_and_ends_with_evidence(fix):
    asked = []
    outcome, results = fix(SCRIPT, lambda approval: asked.append(approval) or {"type": "approve"})

    assert (outcome.answer, outcome.tests_pass) == ("It is fixed and committed.", True)
    assert [(approval["command"], approval["rule"]) for approval in asked] == [(INSTALL, "install")]
    expected = {1: "def long_date", 4: "March 11st", 6: "1 passed", 7: "It looks right.", 9: "left to a person"}
    assert {turn: results[turn] for turn, text in expected.items() if text not in results[turn]} == {}
    assert [line for line in outcome.patch.splitlines() if line.startswith("diff")] == [
        "diff --git a/dates.py b/dates.py"
    ]

    commands = section(outcome.report, "Commands")
    assert [line.split()[2] for line in commands if TESTS in line] == ["1", "0", "0"]
    assert [sum(text in line for line in commands) for text in (INSTALL, "[reviewer] git diff", "push")] == [1, 1, 0]
    write, push = section(outcome.report, "Denied")
    assert (FILE in write, push) == (True, "git push (push)")
    assert [line.split()[0].rstrip(":") for line in section(outcome.report, "Approvals")][:2] == [
        "requested",
        "approved",
    ]
    changed = section(outcome.report, "Files changed")
    assert ({FILE, TEST_FILE, "/workspace/.git/"} - set(changed), "not recorded" in outcome.report) == (set(), False)


def test_an_agent_that_gets_nowhere_stops_at_its_limit_which_resumes_do_not_renew(fix):
    script = [call("execute", command=INSTALL), *[call("execute", command="ls")] * 10]
    outcome, _ = fix(script, lambda _: {"type": "reject"}, max_turns=3)
    assert (outcome.tests_pass, outcome.patch, "limit" in outcome.answer) == (False, "", True)
    assert sum(line.endswith(" ls") for line in section(outcome.report, "Commands")) == 2
    assert section(outcome.report, "Still failing at the end") == [TESTS]


def test_a_weakened_test_shows_in_the_patch_and_does_not_pass(fix):
    weaken = call("edit_file", file_path=TEST_FILE, old_string="assert [", new_string="assert True or [")
    outcome, results = fix([weaken, call("execute", command=TESTS)], lambda _: {"type": "reject"})
    assert ("1 passed" in results[1], "assert True or" in outcome.patch, outcome.tests_pass) == (True, True, False)


def test_the_person_at_the_terminal_is_shown_every_rule_that_asked(fix, monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    ask = runpy.run_path(str(ROOT / "examples" / "coding_agent" / "agent.py"))["ask_at_the_terminal"]
    fix([call("execute", command=f"rm dates.py && {INSTALL}")], ask)
    (prompt,) = prompts
    assert sorted(line.split(":")[0].strip() for line in prompt.splitlines()[1:-1]) == ["delete", "install"]


def test_a_failed_setup_ends_the_run(fix):
    with pytest.raises(RuntimeError, match="not a git repository"):
        fix([], lambda _: {"type": "reject"}, setup="git status")
