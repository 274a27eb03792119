// An approval as a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware.

import { toJson } from "@bufbuild/protobuf";
import { interrupt, type LangGraphRunnableConfig } from "@langchain/langgraph";

import type { Client } from "../client.js";
import { ApprovalRejectedError, ApprovalRequiredError, ThimbleError } from "../errors.js";
import { type Approval, ApprovalSchema } from "../gen/thimble/v1/approvals_pb.js";
import { CallInterrupt, scratchpadOf } from "./interrupts.js";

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
  | { type: "approve"; forSession?: boolean; rules?: string[] }
  | { type: "edit"; editedAction: { name?: string; args: { command: string } } }
  | { type: "reject" }
  | { type: "respond"; message: string }
);

export class Approvals {
  constructor(
    readonly client: Client,
    readonly approver?: Client,
  ) {}

  /** Makes a call, and pauses the graph if the policy asks. After a pause, `attempt` is given the approval. */
  async run<T>(
    config: LangGraphRunnableConfig | undefined,
    thread: string,
    action: Action,
    attempt: (approval?: Approval) => Promise<T>,
  ): Promise<T> {
    const scratchpad = scratchpadOf(config);
    if (!scratchpad) return attempt();
    const callInterrupt = new CallInterrupt<ReviewRequest>(scratchpad, [thread, action]);
    let question = callInterrupt.earlierQuestion();
    if (!question) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof ApprovalRequiredError)) throw error;
        const pending = await this.client.approval(error.approvalId);
        question = reviewRequest(action, pending);
      }
    }
    const decision = review(callInterrupt, question);
    const approval = await this.#decide(String(question.approval.tenant), String(question.approval.id), decision);
    return attempt(approval);
  }

  /** Submits the decision, and throws unless the call is to be made again. If two people disagree, rejection wins. */
  async #decide(tenant: string, id: string, decision: Decision): Promise<Approval> {
    const approver = this.approver?.using({ tenant });
    const approves = decision.type === "approve" || decision.type === "edit";
    if (!approves && !approver) throw rejection(decision.message);
    const submitted = approver ? await submitDecision(approver, id, decision) : undefined;
    const approval = submitted ?? (await this.client.approval(id));
    if (!approves) {
      // Someone else approved it meanwhile. Revoke that, or the model could run the call by repeating it.
      if (approval.state === "Approved") await approver?.revoke(id, { onBehalfOf: decision.onBehalfOf });
      throw rejection(decision.message);
    }
    if (approval.state === "Rejected") throw rejection(approval.message);
    if (decision.type === "edit" && !approval.editedCommand) {
      const message = `Nothing was done: the edit needs a person's approval (id ${id}).`;
      throw new ApprovalRequiredError("APPROVAL_REQUIRED", message, { approval: id });
    }
    return approval;
  }
}

function reviewRequest(action: Action, approval: Approval): ReviewRequest {
  const allowedDecisions: Decision["type"][] =
    approval.kind === "command" ? ["approve", "edit", "reject", "respond"] : ["approve", "reject", "respond"];
  const reasons = approval.rules.map(({ policy, rule, reason }) => {
    const name = rule ? `${policy}/${rule}` : policy;
    return `${name}: ${reason}`;
  });
  const explanation = reasons.join("\n") || approval.reason;
  return {
    actionRequests: [{ ...action, description: `${approval.command}\n${explanation}` }],
    reviewConfigs: [{ actionName: action.name, allowedDecisions }],
    approval: toJson(ApprovalSchema, approval) as Record<string, unknown>,
  };
}

/** Pauses the graph until it is resumed with a decision. */
function review(callInterrupt: CallInterrupt<ReviewRequest>, question: ReviewRequest): Decision {
  const [action] = question.actionRequests;
  const [{ allowedDecisions }] = question.reviewConfigs;
  const hint = `Resume with { decisions: [{ type }] }, of the types ${allowedDecisions.join(", ")}.`;
  const description = `${action.description}\n${hint}`;
  const questionWithHint = { ...question, actionRequests: [{ ...action, description }] };
  // LangGraph replays a task's answers, so throwing on a malformed one would fail every later resume too.
  let answer = callInterrupt.ask(question);
  for (;;) {
    const decision = parseDecision(answer);
    if (decision && allowedDecisions.includes(decision.type)) return decision;
    answer = interrupt(questionWithHint);
  }
}

/** A property of a value of any type, even null. */
const field = (value: unknown, name: string) => (Object(value) as Record<string, unknown>)[name];

/** Undefined unless the answer holds exactly one well-formed decision. */
function parseDecision(answer: unknown): Decision | undefined {
  const decisions = field(answer, "decisions") ?? [answer];
  if (!Array.isArray(decisions) || decisions.length !== 1) return undefined;
  const decision: unknown = decisions[0];
  const editedArgs = field(field(decision, "editedAction"), "args");
  const command = field(editedArgs, "command");
  // An empty edit would approve the command as it was.
  if (field(decision, "type") === "edit" && (typeof command !== "string" || !command.trim())) return undefined;
  if (!Array.isArray(field(decision, "rules") ?? [])) return undefined;
  return decision as Decision | undefined;
}

/** Sends the decision to the gateway. Undefined if the approval is no longer pending. */
async function submitDecision(approver: Client, id: string, decision: Decision): Promise<Approval | undefined> {
  const note = { message: decision.message, onBehalfOf: decision.onBehalfOf };
  switch (decision.type) {
    case "approve": {
      // To the gateway an empty list means all the rules, but a person who ticked none meant none.
      const forSession = decision.forSession === true && decision.rules?.length !== 0;
      const rules = forSession ? decision.rules : undefined;
      return approver.approve(id, { ...note, forSession, rules }).catch(ignoreAlreadyDecided);
    }
    case "edit":
      return approver.approve(id, { ...note, editedCommand: decision.editedAction.args.command });
    case "reject":
    case "respond":
      return approver.reject(id, note).catch(ignoreAlreadyDecided);
  }
}

function ignoreAlreadyDecided(error: unknown): undefined {
  if (!(error instanceof ThimbleError && error.reason === "APPROVAL_CLOSED")) throw error;
}

function rejection(message?: string): ApprovalRejectedError {
  const text = `An approver rejected this. Do not try to get around it. ${message ?? ""}`;
  return new ApprovalRejectedError("APPROVAL_REJECTED", text.trim());
}
