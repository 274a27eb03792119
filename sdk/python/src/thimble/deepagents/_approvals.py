"""Turns the policy's `ask` into a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware."""

from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from langgraph.types import interrupt

from thimble import ApprovalRejected, ApprovalRequired, Client, FailedPrecondition, InvalidArgument, Sandbox
from thimble.v1.approvals_pb2 import Approval

from ._threads import Recent, T, Threads, current_config


class Approvals:
    def __init__(self, approver: Client | None):
        self._approver = approver
        # A call starts again on resume. Were it tried first, a policy relaxed meanwhile would run it though rejected.
        self._shown: Recent[Approval] = Recent()

    def run(self, threads: Threads, tool: str, args: dict[str, str], action: Callable[[Sandbox], T]) -> T:
        """Interrupts at most once: on a later resume, the first answer would be replayed for the second question."""
        task = current_config().get("configurable", {}).get("checkpoint_ns")
        if not (self._approver and task):
            return threads.run(action)
        key = (*threads.current(), task, tool, *args.values())
        if not (approval := self._shown.get(key)):
            try:
                return threads.run(action)
            except ApprovalRequired as required:
                approval = self._shown.put(key, threads.sandbox().client.approval(required.approval_id))
        answer = interrupt(_question(tool, args, approval))
        self._shown.forget(key)
        _decide(self._approver.using(tenant=approval.tenant), approval.id, answer)
        return threads.run(action)


def _question(tool: str, args: dict[str, str], approval: Approval) -> dict[str, Any]:
    decisions = ["approve", *(["edit"] if approval.kind == "command" else []), "reject", "respond"]
    return {
        "action_requests": [{"name": tool, "args": args, "description": approval.reason}],
        "review_configs": [{"action_name": tool, "allowed_decisions": decisions}],
        "approval": MessageToDict(
            approval, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        ),
    }


def _decide(approver: Client, id: str, answer: object) -> None:
    """Returns only if the call is to be made again."""
    match answer:
        case {"decisions": [Mapping() as decision]} | (Mapping() as decision):
            message, person = str(decision.get("message") or ""), str(decision.get("on_behalf_of") or "")
        case _:
            decision, message, person = {}, "", ""
    match decision:
        case {"type": "approve"}:
            _unless_decided(lambda: approver.approve(id, message=message, on_behalf_of=person))
        case {"type": "edit", "edited_action": {"args": {"command": str(command)}}} if command.strip():
            approver.approve(id, edited_command=command, message=message, on_behalf_of=person)
        case {"type": "reject" | "respond"}:
            _unless_decided(lambda: approver.reject(id, message, on_behalf_of=person))
            text = f"An approver rejected this. Do not try to get around it. {message}"
            raise ApprovalRejected(text.strip(), "APPROVAL_REJECTED")
        case _:
            text = "Nothing was done: the run was resumed with something other than one decision."
            raise InvalidArgument(text, "INVALID_ARGUMENT")


def _unless_decided(decide: Callable[[], object]) -> None:
    try:
        decide()
    except FailedPrecondition as error:
        if error.reason != "APPROVAL_CLOSED":
            raise
