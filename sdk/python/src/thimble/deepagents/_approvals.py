"""Turns the policy's `ask` into a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from thimble import ApprovalRejected, ApprovalRequired, Client, FailedPrecondition, InvalidArgument, Sandbox
from thimble.v1.approvals_pb2 import Approval

from ._interrupts import CallInterrupt, Question, current_scratchpad
from ._sandboxes import SandboxCache, T


class Approvals:
    def __init__(self, approver: Client | None):
        self._approver = approver

    def run(
        self,
        sandboxes: SandboxCache,
        tool: str,
        args: dict[str, str],
        action: Callable[[Sandbox], T],
        edited_action: Callable[[Sandbox, Approval], T] | None = None,
    ) -> T:
        """Interrupts at most once. `edited_action` takes the place of `action` if the person edits the command."""
        scratchpad = current_scratchpad()
        if scratchpad is None:
            return sandboxes.run(action)
        call_interrupt = CallInterrupt(scratchpad, [sandboxes.current(), tool, args])
        question = call_interrupt.earlier_question()
        if question is None:
            try:
                return sandboxes.run(action)
            except ApprovalRequired as required:
                if not self._approver:
                    raise
                pending = sandboxes.sandbox().client.approval(required.approval_id)
                question = _question(tool, args, pending)
        answer = call_interrupt.ask(question)
        decision = _parse_decision(answer)
        if not self._approver:
            text = "Nothing was done: this backend has no approver to pass the decision on."
            raise FailedPrecondition(text, "APPROVAL_REQUIRED")
        shown = question["approval"]
        approver = self._approver.using(tenant=shown["tenant"])
        approval = _decide(approver, shown["id"], decision)
        if edited_action and approval.edited_command:
            return sandboxes.run(lambda sandbox: edited_action(sandbox, approval))
        return sandboxes.run(action)


def _question(tool: str, args: dict[str, str], approval: Approval) -> Question:
    if approval.kind == "command":
        decisions = ["approve", "edit", "reject", "respond"]
    else:
        decisions = ["approve", "reject", "respond"]
    reasons = []
    for asking in approval.rules:
        name = f"{asking.policy}/{asking.rule}".removesuffix("/")
        reasons.append(f"{name}: {asking.reason}")
    return {
        "action_requests": [{"name": tool, "args": args, "description": "\n".join(reasons) or approval.reason}],
        "review_configs": [{"action_name": tool, "allowed_decisions": decisions}],
        "approval": MessageToDict(
            approval, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        ),
    }


@dataclass
class _Decision:
    approves: bool
    message: str
    person: str
    edited_command: str = ""
    for_session: bool = False
    rules: tuple[str, ...] = ()


def _parse_decision(answer: object) -> _Decision:
    """Takes one decision, bare or as `{"decisions": [decision]}`."""
    fields: Mapping[Any, Any] = {}
    match answer:
        case {"decisions": [Mapping() as given]} | (Mapping() as given):
            fields = given
    message = str(fields.get("message") or "")
    person = str(fields.get("on_behalf_of") or "")
    match fields:
        case {"type": "approve", "for_session": True, "rules": [*rules]}:
            # To the gateway an empty list means all the rules, but a person who ticked none meant none.
            return _Decision(True, message, person, for_session=bool(rules), rules=tuple(map(str, rules)))
        case {"type": "approve"} if fields.get("rules") is None or fields.get("for_session") is not True:
            return _Decision(True, message, person, for_session=fields.get("for_session") is True)
        case {"type": "edit", "edited_action": {"args": {"command": str(command)}}} if command.strip():
            return _Decision(True, message, person, edited_command=command)
        case {"type": "reject" | "respond"}:
            return _Decision(False, message, person)
    text = "Nothing was done: the run was resumed with something other than one decision."
    raise InvalidArgument(text, "INVALID_ARGUMENT")


def _decide(approver: Client, id: str, decision: _Decision) -> Approval:
    """Submits the decision, and raises unless the call is to be made again. If two people disagree, rejection wins."""
    try:
        if decision.approves:
            approval = approver.approve(
                id,
                edited_command=decision.edited_command,
                for_session=decision.for_session,
                rules=decision.rules,
                message=decision.message,
                on_behalf_of=decision.person,
            )
        else:
            approval = approver.reject(id, decision.message, on_behalf_of=decision.person)
    except FailedPrecondition as error:
        if error.reason != "APPROVAL_CLOSED" or decision.edited_command:
            raise
        approval = approver.approval(id)
    if decision.approves and approval.state != "Rejected":
        return approval
    if approval.state == "Approved":
        # Someone else approved it meanwhile. Revoke that, or the model could run the call by repeating it.
        approver.revoke(id, on_behalf_of=decision.person)
    message = approval.message if decision.approves else decision.message
    text = f"An approver rejected this. Do not try to get around it. {message}"
    raise ApprovalRejected(text.strip(), "APPROVAL_REJECTED")
