"""A coding agent that fixes a failing test in a sandbox, and ends with the evidence of what it did."""

import argparse
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepagents import CompiledSubAgent, FilesystemMiddleware, create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelCallLimitMiddleware, TodoListMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import thimble
from thimble.deepagents import ThimbleBackend

REPOSITORY = Path(__file__).parent / "repository"
TASK = "A test in /workspace fails. Fix the code, not the test."
INSTRUCTIONS = """Plan with write_todos. Read the code, patch it, and run `python -m pytest -q`; repair it until the
tests pass. Then have the reviewer check the change, and commit it.
When something is refused, do as the refusal says."""
REVIEW_INSTRUCTIONS = "Review the uncommitted change in /workspace. You can read, but not change or run the project."
FIRST_COMMIT = """git init -q && git config user.name Agent && git config user.email agent@example.com &&
git add -A && git commit -qm 'Import the project'"""

Middleware = list[AgentMiddleware[Any, Any, Any]]


@dataclass
class Outcome:
    answer: str
    tests_pass: bool
    patch: str
    report: str


def fix(
    model: str | BaseChatModel,
    decide: Callable[[dict[str, Any]], dict[str, Any]],
    *,
    client: thimble.Client,
    approver: thimble.Client,
    auditor: thimble.Client,
    max_turns: int = 30,
) -> Outcome:
    """`decide` is given each approval that the policy asks for, and returns the decision."""
    backend = ThimbleBackend(client, approver=approver, report_changes=True)
    # The gateway holds the reviewer to this, whatever its prompt or the repository tells it.
    read_only = backend.scoped("reviewer", restrict=["readonly"])
    reviewing: Middleware = [FilesystemMiddleware(backend=read_only), ModelCallLimitMiddleware(run_limit=max_turns)]
    reviewer = CompiledSubAgent(
        name="reviewer",
        description="Reviews the uncommitted change.",
        runnable=create_agent(model, system_prompt=REVIEW_INSTRUCTIONS, middleware=reviewing),
    )
    # Each resume is a new run, so the limit is the thread's.
    working: Middleware = [TodoListMiddleware(), ModelCallLimitMiddleware(thread_limit=max_turns)]
    agent = create_deep_agent(
        model,
        system_prompt=INSTRUCTIONS,
        backend=backend,
        middleware=working,
        subagents=[reviewer],
        checkpointer=InMemorySaver(),
    )

    thread = f"fix-dates-{secrets.token_hex(4)}"
    config: RunnableConfig = {"configurable": {"thread_id": thread}}
    with thimble.Sandbox(thread, client=client, ephemeral=True) as sandbox:
        sandbox.files.upload_directory(REPOSITORY)
        setup = sandbox.exec(FIRST_COMMIT, intent="Set up the repository")
        if setup.exit_code != 0:
            raise RuntimeError(f"Cannot set up the repository: {setup.stderr}")
        sandbox.files.mark()

        state = agent.invoke({"messages": [{"role": "user", "content": TASK}]}, config)
        while questions := state.get("__interrupt__"):
            answers = {question.id: decide(question.value["approval"]) for question in questions}
            state = agent.invoke(Command(resume=answers), config)

        patch = sandbox.files.diff().decode(errors="replace")
        # The model's word that the tests pass is not evidence, nor is a test that it could have edited.
        sandbox.files.upload(REPOSITORY / "test_dates.py", "test_dates.py")
        verified = sandbox.exec("python -m pytest -q", intent="Verify the result")
    return Outcome(state["messages"][-1].text, verified.exit_code == 0, patch, auditor.report(thread).text)


def ask_at_the_terminal(approval: dict[str, Any]) -> dict[str, Any]:
    # The model wrote the command, which the reasons quote, so its control characters are shown as escapes.
    reasons = "".join(f"  {rule['rule'] or rule['policy']}: {rule['reason']!r}\n" for rule in approval["rules"])
    answer = input(f"{approval['command']!r} needs approval:\n{reasons}Allow it? [y/N] ")
    return {"type": "approve" if answer.strip().lower() == "y" else "reject"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="PROVIDER:MODEL, as LangChain's init_chat_model takes it")
    parser.add_argument("--max-turns", type=int, default=30)
    args = parser.parse_args()
    if not (token := os.environ.get("THIMBLE_APPROVER_TOKEN")):
        parser.error("set THIMBLE_APPROVER_TOKEN to a credential with the roles approver and auditor")
    with thimble.Client() as client:
        person = client.using(token=token)
        outcome = fix(
            args.model, ask_at_the_terminal, client=client, approver=person, auditor=person, max_turns=args.max_turns
        )
    print(outcome.answer, outcome.patch, outcome.report, sep="\n\n")
    raise SystemExit(0 if outcome.tests_pass else 1)


if __name__ == "__main__":
    main()
