import { type Approval, ApprovalService } from "./gen/thimble/v1/approvals_pb.js";
import { AuditService, type Report } from "./gen/thimble/v1/audit_pb.js";
import { type OpenSessionRequestSchema, type Session, SessionService } from "./gen/thimble/v1/sessions_pb.js";
import { type Snapshot, SnapshotService } from "./gen/thimble/v1/storage_pb.js";
import { type Fields, Rpc } from "./rpc.js";
import { Sandbox } from "./sandbox.js";
import type { Identity, Settings } from "./settings.js";
import { REPEATABLE, Thread } from "./thread.js";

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

interface Note {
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
    const { session, created } = await this.rpc.call(openSession, { ...settings, thread }, { ...REPEATABLE, signal });
    const expected = incarnation === false ? undefined : incarnation || session?.incarnation;
    return new Sandbox(new Thread(this.rpc, thread, expected), created, ephemeral);
  }

  sessions(): Promise<Session[]> {
    return this.rpc.all(SessionService.method.listSessions, {}, (page) => page.sessions);
  }

  /** Those of one thread or of all, oldest first. */
  snapshots(thread?: string): Promise<Snapshot[]> {
    return this.rpc.all(SnapshotService.method.listSnapshots, { thread }, (page) => page.snapshots);
  }

  async deleteSnapshot(id: string): Promise<void> {
    await this.rpc.call(SnapshotService.method.deleteSnapshot, { id });
  }

  approval(id: string): Promise<Approval> {
    return this.rpc.call(approvals.getApproval, { id }, REPEATABLE);
  }

  /** This and the next four need the approver role. */
  approvals(filter: ApprovalFilter = {}): Promise<Approval[]> {
    return this.rpc.all(approvals.listApprovals, filter, (page) => page.approvals);
  }

  /** What `approvals` gives, and then every change. After a lost connection it begins again. */
  watchApprovals({ signal, ...filter }: ApprovalFilter & { signal?: AbortSignal } = {}): AsyncGenerator<
    Approval,
    void
  > {
    return this.rpc.stream(approvals.watchApprovals, filter, { ...REPEATABLE, signal });
  }

  /** `editedCommand` runs instead, and `forSession` approves the rule for the rest of the session. */
  approve(id: string, decision?: Note & { editedCommand?: string; forSession?: boolean }): Promise<Approval> {
    return this.rpc.call(approvals.decideApproval, { ...decision, id, approve: true });
  }

  reject(id: string, note?: Note): Promise<Approval> {
    return this.rpc.call(approvals.decideApproval, { ...note, id, approve: false });
  }

  /** Lets a session, or one of its sub-agents, go on after the circuit breaker has paused it. */
  async resetBreaker(thread: string, agent?: string): Promise<void> {
    await this.rpc.call(approvals.resetBreaker, { thread, agent }, REPEATABLE);
  }

  /** The evidence of a thread's work. */
  report(thread: string): Promise<Report> {
    return this.rpc.call(AuditService.method.getReport, { thread }, REPEATABLE);
  }

  /** Leaves every sandbox as it is. A process can exit without this. */
  disconnect(): void {
    this.rpc.close();
  }

  [Symbol.dispose](): void {
    this.disconnect();
  }
}
