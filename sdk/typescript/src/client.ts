import { dataOf } from "./files.js";
import { type Approval, ApprovalService } from "./gen/thimble/v1/approvals_pb.js";
import { AuditService, type Report } from "./gen/thimble/v1/audit_pb.js";
import { type OpenSessionRequestSchema, type Session, SessionService } from "./gen/thimble/v1/sessions_pb.js";
import { type Snapshot, SnapshotService } from "./gen/thimble/v1/storage_pb.js";
import { type Fields, Rpc } from "./rpc.js";
import { Sandbox } from "./sandbox.js";
import type { Identity, Settings } from "./settings.js";
import { ThreadRpc } from "./thread.js";

const approvals = ApprovalService.method;

export type OpenOptions = Fields<typeof OpenSessionRequestSchema> & {
  /** Destroy the sandbox at the end of an `await using` block. */
  ephemeral?: boolean;
  /** The incarnation that calls expect, such as an earlier turn's. By default the present one; with false, any. */
  incarnation?: string | false;
  signal?: AbortSignal;
};

interface ApprovalFilter {
  thread?: string;
  /** Include those that are no longer pending. */
  all?: boolean;
}

interface DecisionNote {
  /** Shown to the agent. */
  message?: string;
  /** The person who decided, when a backend passes the decision on. */
  onBehalfOf?: string;
}

/** A credential and a connection, which any number of sandboxes can share. */
export class Client implements Disposable {
  /** For the methods that have no wrapper here, such as those of the audit trail. */
  readonly rpc: Rpc;

  constructor(settings: Settings | Rpc = {}) {
    this.rpc = settings instanceof Rpc ? settings : new Rpc(settings);
  }

  /** A client on the same connection, with another credential or tenant. */
  using(identity: Identity): Client {
    return new Client(this.rpc.using(identity));
  }

  /** Gets or creates the thread's sandbox, and returns when commands can run. */
  async open(thread: string, options: OpenOptions = {}): Promise<Sandbox> {
    const { ephemeral = false, incarnation, signal, ...settings } = options;
    const { openSession } = SessionService.method;
    const { session, created } = await this.rpc.call(openSession, { ...settings, thread }, { signal });
    const expected = incarnation === false ? undefined : incarnation || session?.incarnation;
    return new Sandbox(new ThreadRpc(this.rpc, thread, expected), created, ephemeral);
  }

  sessions(): Promise<Session[]> {
    return this.rpc.all(SessionService.method.listSessions, {}, (page) => page.sessions);
  }

  /** The snapshots of one thread or of all, oldest first. */
  snapshots(thread?: string): Promise<Snapshot[]> {
    return this.rpc.all(SnapshotService.method.listSnapshots, { thread }, (page) => page.snapshots);
  }

  async deleteSnapshot(id: string): Promise<void> {
    await this.rpc.call(SnapshotService.method.deleteSnapshot, { id });
  }

  /** The pieces of a plain tar with the directories `workspace` and `home`. It throws if it is cut short. */
  exportSnapshot(id: string, { signal }: { signal?: AbortSignal } = {}): AsyncGenerator<Uint8Array, void> {
    return dataOf(this.rpc.stream(SnapshotService.method.exportSnapshot, { id }, { signal }));
  }

  /** Secrets read `[redacted]`, unless an approver asks to `reveal` them, which is recorded. */
  approval(id: string, options?: { reveal?: boolean }): Promise<Approval> {
    return this.rpc.call(approvals.getApproval, { ...options, id });
  }

  /** The pending approvals. This and the methods after it, up to `resetBreaker`, need the approver role. */
  approvals(filter: ApprovalFilter = {}): Promise<Approval[]> {
    return this.rpc.all(approvals.listApprovals, filter, (page) => page.approvals);
  }

  /** Yields what `approvals` returns, and then every change. After a lost connection it starts over. */
  watchApprovals(options: ApprovalFilter & { signal?: AbortSignal } = {}): AsyncGenerator<Approval, void> {
    const { signal, ...filter } = options;
    return this.rpc.stream(approvals.watchApprovals, filter, { repeatable: true, signal });
  }

  /** `editedCommand` runs instead, and `forSession` also grants the rules that asked, or only `rules` of them. */
  approve(
    id: string,
    decision?: DecisionNote & { editedCommand?: string; forSession?: boolean; rules?: string[] },
  ): Promise<Approval> {
    return this.rpc.call(approvals.decideApproval, { ...decision, id, approve: true });
  }

  reject(id: string, note?: DecisionNote): Promise<Approval> {
    return this.rpc.call(approvals.decideApproval, { ...note, id, approve: false });
  }

  /** The approvals whose `grantedRules` are in force, oldest first. */
  grants(thread?: string): Promise<Approval[]> {
    return this.rpc.all(approvals.listGrants, { thread }, (page) => page.approvals);
  }

  /** Revokes the given `rules` of an approval. With no `rules`, revokes all that it allows. */
  revoke(id: string, options?: Pick<DecisionNote, "onBehalfOf"> & { rules?: string[] }): Promise<Approval> {
    return this.rpc.call(approvals.revokeApproval, { ...options, id });
  }

  /** Lets a session, or one of its sub-agents, go on after the circuit breaker has paused it. */
  async resetBreaker(thread: string, agent?: string): Promise<void> {
    await this.rpc.call(approvals.resetBreaker, { thread, agent });
  }

  /** Ends the tokens issued so far to one sub-agent, or to all. An approver may do this too. */
  async revokeTokens(thread: string, agent?: string): Promise<void> {
    await this.rpc.call(SessionService.method.revokeTokens, { thread, agent });
  }

  /** A report of a thread's work, from the audit trail. */
  report(thread: string): Promise<Report> {
    return this.rpc.call(AuditService.method.getReport, { thread });
  }

  /** Closes the connection, and leaves every sandbox as it is. A process can exit without this. */
  disconnect(): void {
    this.rpc.close();
  }

  [Symbol.dispose](): void {
    this.disconnect();
  }
}
