// An approval as a LangGraph interrupt, in the shapes of LangChain's human-in-the-loop middleware.

import { toJson } from "@bufbuild/protobuf";
import { interrupt, type LangGraphRunnableConfig } from "@langchain/langgraph";

import type { Client } from "../client.js";
import { ApprovalRejectedError, ApprovalRequiredError, ThimbleError } from "../errors.js";
import { type Approval, ApprovalSchema } from "../gen/thimble/v1/approvals_pb.js";
import { Questioner, scratchpadOf } from "./questions.js";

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
    const questioner = new Questioner<ReviewRequest>(scratchpad, [thread, action]);
    let question = questioner.earlierQuestion();
    if (!question) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof ApprovalRequiredError)) throw error;
        question = reviewRequest(action, await this.client.approval(error.approvalId));
      }
    }
    const decision = review(questioner, question);
    return attempt(await this.#decide(String(question.approval.tenant), String(question.approval.id), decision));
  }

  /** Returns only if the call is to be made again. Where two people disagree, the rejection stands. */
  async #decide(tenant: string, id: string, decision: Decision): Promise<Approval> {
    const approver = this.approver?.using({ tenant });
    const approves = decision.type === "approve" || decision.type === "edit";
    if (!approves && !approver) throw rejection(decision.message);
    const approval = (approver && (await passOn(approver, id, decision))) ?? (await this.client.approval(id));
    if (!approves) {
      // Someone else has approved it, so the model would only have to repeat the call.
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
  const reasons = approval.rules.map(({ policy, rule, reason }) => `${rule ? `${policy}/${rule}` : policy}: ${reason}`);
  return {
    actionRequests: [{ ...action, description: `${approval.command}\n${reasons.join("\n") || approval.reason}` }],
    reviewConfigs: [{ actionName: action.name, allowedDecisions }],
    approval: toJson(ApprovalSchema, approval) as Record<string, unknown>,
  };
}

/** Pauses the graph until it is resumed with a decision. */
function review(questioner: Questioner<ReviewRequest>, question: ReviewRequest): Decision {
  const [action] = question.actionRequests;
  const [{ allowedDecisions }] = question.reviewConfigs;
  const hint = `Resume with { decisions: [{ type }] }, of the types ${allowedDecisions.join(", ")}.`;
  const again = { ...question, actionRequests: [{ ...action, description: `${action.description}\n${hint}` }] };
  // LangGraph replays a task's answers, so throwing on a malformed one would fail every later resume too.
  for (let answer = questioner.ask(question); ; answer = interrupt(again)) {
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
  if (!Array.isArray(field(decision, "rules") ?? [])) return undefined;
  return decision as Decision | undefined;
}

/** Undefined if the approval is no longer pending. */
async function passOn(approver: Client, id: string, decision: Decision): Promise<Approval | undefined> {
  const note = { message: decision.message, onBehalfOf: decision.onBehalfOf };
  switch (decision.type) {
    case "approve": {
      // To the gateway an empty list means all the rules, but a person who ticked none meant none.
      const forSession = decision.forSession === true && decision.rules?.length !== 0;
      const rules = forSession ? decision.rules : undefined;
      return approver.approve(id, { ...note, forSession, rules }).catch(unlessDecided);
    }
    case "edit":
      return approver.approve(id, { ...note, editedCommand: decision.editedAction.args.command });
    case "reject":
    case "respond":
      return approver.reject(id, note).catch(unlessDecided);
  }
}

function unlessDecided(error: unknown): undefined {
  if (!(error instanceof ThimbleError && error.reason === "APPROVAL_CLOSED")) throw error;
}

function rejection(message?: string): ApprovalRejectedError {
  const text = `An approver rejected this. Do not try to get around it. ${message ?? ""}`;
  return new ApprovalRejectedError("APPROVAL_REJECTED", text.trim());
}
