// An approval as a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware.

import { toJson } from "@bufbuild/protobuf";
import { GraphValueError, interrupt } from "@langchain/langgraph";

import type { Client } from "../client.js";
import { type Approval, ApprovalSchema } from "../gen/thimble/v1/approvals_pb.js";

/** The tool call that needs approval, as the model made it. */
export interface Action {
  name: string;
  args: Record<string, unknown>;
}

/** The value of the interrupt. */
export interface ReviewRequest {
  actionRequests: [Action & { description: string }];
  reviewConfigs: [{ actionName: string; allowedDecisions: Decision["type"][] }];
  /** The whole approval, as JSON. */
  approval: Record<string, unknown>;
}

/** Resume with one of these, or with `{ decisions: [one] }`. */
export type Decision = { message?: string; onBehalfOf?: string } & (
  | { type: "approve"; forSession?: boolean }
  | { type: "edit"; editedAction: { name?: string; args: { command: string } } }
  | { type: "reject" }
  | { type: "respond"; message: string }
);

/** Pauses the graph until it is resumed with a decision. Undefined if it has no checkpointer, and so cannot pause. */
export function review(action: Action, approval: Approval): Decision | undefined {
  const allowedDecisions: Decision["type"][] =
    approval.kind === "command" ? ["approve", "edit", "reject", "respond"] : ["approve", "reject", "respond"];
  for (
    let hint = "";
    ;
    hint = `\nResume with { decisions: [{ type }] }, of the types ${allowedDecisions.join(", ")}.`
  ) {
    const request: ReviewRequest = {
      actionRequests: [{ ...action, description: `${approval.command}\n${approval.reason}${hint}` }],
      reviewConfigs: [{ actionName: action.name, allowedDecisions }],
      approval: toJson(ApprovalSchema, approval) as Record<string, unknown>,
    };
    let answer: unknown;
    try {
      answer = interrupt(request);
    } catch (error) {
      if (error instanceof GraphValueError) return undefined;
      throw error;
    }
    // LangGraph replays a task's answers, so throwing on a malformed one would fail every later resume too.
    const decision = parse(answer);
    if (decision && allowedDecisions.includes(decision.type)) return decision;
  }
}

const field = (value: unknown, name: string) => (Object(value) as Record<string, unknown>)[name];

function parse(answer: unknown): Decision | undefined {
  const decisions = field(answer, "decisions") ?? [answer];
  if (!Array.isArray(decisions) || decisions.length !== 1) return undefined;
  const decision: unknown = decisions[0];
  const command = field(field(field(decision, "editedAction"), "args"), "command");
  // An empty edit would approve the command as it was.
  if (field(decision, "type") === "edit" && (typeof command !== "string" || !command.trim())) return undefined;
  return decision as Decision | undefined;
}

export function decide(approver: Client, id: string, decision: Decision): Promise<Approval> {
  const note = { message: decision.message, onBehalfOf: decision.onBehalfOf };
  switch (decision.type) {
    case "approve":
      return approver.approve(id, { ...note, forSession: decision.forSession === true });
    case "edit":
      return approver.approve(id, { ...note, editedCommand: decision.editedAction.args.command });
    case "reject":
    case "respond":
      return approver.reject(id, note);
  }
}
