// An approval as a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware.

import { createHash } from "node:crypto";

import { toJson } from "@bufbuild/protobuf";
import { GraphValueError, interrupt } from "@langchain/langgraph";

import type { Client } from "../client.js";
import { ApprovalRejectedError, ApprovalRequiredError, ThimbleError } from "../errors.js";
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

const MAX_PAUSED_CALLS = 10_000;

export class Approvals {
  // A call starts again on resume. Were it tried first, a rule approved meanwhile would run it though rejected.
  readonly #shown = new Map<string, { approval: Approval; required: ApprovalRequiredError }>();

  constructor(
    readonly client: Client,
    readonly approver?: Client,
  ) {}

  /** Makes a call, and pauses the graph if the policy asks. `task` is whatever tells its step from any other. */
  async run<T>(task: unknown, action: Action, attempt: () => Promise<T>): Promise<T> {
    const key = createHash("sha256")
      .update(JSON.stringify([task, action]))
      .digest("base64");
    let shown = this.#shown.get(key);
    if (!shown) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof ApprovalRequiredError)) throw error;
        shown = { approval: await this.client.approval(error.approvalId), required: error };
      }
      this.#shown.set(key, shown);
      if (this.#shown.size > MAX_PAUSED_CALLS) this.#shown.delete(this.#shown.keys().next().value ?? "");
    }
    const decision = review(action, shown.approval);
    this.#shown.delete(key);
    if (!decision) throw shown.required;
    await decide(this.approver?.using({ tenant: shown.approval.tenant }), shown.approval.id, decision);
    return attempt();
  }
}

/** Pauses the graph until it is resumed with a decision. Undefined if it has no checkpointer, and so cannot pause. */
function review(action: Action, approval: Approval): Decision | undefined {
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

/** Returns only if the call is to be made again. */
async function decide(approver: Client | undefined, id: string, decision: Decision): Promise<void> {
  const note = { message: decision.message, onBehalfOf: decision.onBehalfOf };
  switch (decision.type) {
    case "approve":
      await approver?.approve(id, { ...note, forSession: decision.forSession === true }).catch(unlessDecided);
      return;
    case "edit":
      await approver?.approve(id, { ...note, editedCommand: decision.editedAction.args.command });
      return;
    case "reject":
    case "respond": {
      await approver?.reject(id, note).catch(unlessDecided);
      const message = `An approver rejected this. Do not try to get around it. ${decision.message ?? ""}`;
      throw new ApprovalRejectedError("APPROVAL_REJECTED", message.trim());
    }
  }
}

function unlessDecided(error: unknown): void {
  if (!(error instanceof ThimbleError && error.reason === "APPROVAL_CLOSED")) throw error;
}
