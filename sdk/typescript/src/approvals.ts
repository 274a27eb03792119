import { type Approval, ApprovalService } from "./gen/thimble/v1/approvals_pb.js";
import type { Rpc } from "./rpc.js";
import { REPEATABLE } from "./thread.js";

const { method } = ApprovalService;

interface Filter {
  thread?: string;
  /** Include those that are no longer pending. */
  all?: boolean;
}

interface Decision {
  /** Shown to the agent. */
  message?: string;
  /** The person who decided, when a backend passes the decision on. */
  onBehalfOf?: string;
}

/** All but `get` need the approver role, which the credential that asked cannot use for its own requests. */
export class Approvals {
  readonly #rpc: Rpc;

  constructor(rpc: Rpc) {
    this.#rpc = rpc;
  }

  list(filter: Filter = {}): Promise<Approval[]> {
    return this.#rpc.all(method.listApprovals, filter, (page) => page.approvals);
  }

  /** What `list` gives, and then every change. After a lost connection it begins again, so one may come twice. */
  watch({ signal, ...filter }: Filter & { signal?: AbortSignal } = {}): AsyncGenerator<Approval, void> {
    return this.#rpc.stream(method.watchApprovals, filter, { ...REPEATABLE, signal });
  }

  get(id: string): Promise<Approval> {
    return this.#rpc.call(method.getApproval, { id }, REPEATABLE);
  }

  /** `editedCommand` runs instead, and `forSession` approves the rule for the rest of the session. */
  approve(id: string, decision?: Decision & { editedCommand?: string; forSession?: boolean }): Promise<Approval> {
    return this.#rpc.call(method.decideApproval, { ...decision, id, approve: true });
  }

  reject(id: string, decision?: Decision): Promise<Approval> {
    return this.#rpc.call(method.decideApproval, { ...decision, id, approve: false });
  }

  /** Lets a session, or one of its sub-agents, go on after the circuit breaker has paused it. */
  async resetBreaker(thread: string, agent?: string): Promise<void> {
    await this.#rpc.call(method.resetBreaker, { thread, agent }, REPEATABLE);
  }
}
