import { Approvals } from "./approvals.js";
import { type OpenSessionRequestSchema, type Session, SessionService } from "./gen/thimble/v1/sessions_pb.js";
import { type Snapshot, SnapshotService } from "./gen/thimble/v1/storage_pb.js";
import { type Fields, Rpc } from "./rpc.js";
import { Sandbox } from "./sandbox.js";
import type { Settings } from "./settings.js";
import { REPEATABLE, Thread } from "./thread.js";

export type OpenOptions = Fields<typeof OpenSessionRequestSchema> & {
  /** Destroy the sandbox at the end of an `await using` block. */
  ephemeral?: boolean;
  /** The incarnation that calls expect, such as an earlier turn's. By default the present one; with false, any. */
  incarnation?: string | false;
  signal?: AbortSignal;
};

/** A credential and a connection, which any number of sandboxes can share. */
export class Client implements Disposable {
  /** For the methods that have no wrapper here, such as those of the audit trail. */
  readonly rpc: Rpc;
  readonly approvals: Approvals;

  constructor(settings: Settings = {}) {
    this.rpc = new Rpc(settings);
    this.approvals = new Approvals(this.rpc);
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

  /** Disconnects, and leaves every sandbox as it is. A process can exit without this. */
  close(): void {
    this.rpc.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
