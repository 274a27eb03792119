import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import net from "node:net";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, type Sandbox, ThimbleError } from "thimble";

export function setting(name: string): string {
  const value = process.env[name];
  assert(value, `${name} is not set. These tests are run by tests/clients/test_sdk_typescript.py.`);
  return value;
}

export const client = new Client();
export const approver = new Client({ token: setting("THIMBLE_APPROVER_TOKEN") });

/** The tenant, and its sessions with it, are deleted after the tests. */
export const open = (): Promise<Sandbox> => client.open(randomUUID());

export async function failure(call: Promise<unknown>): Promise<ThimbleError> {
  const outcome = await call.catch((error: unknown) => error);
  assert(outcome instanceof ThimbleError, outcome instanceof Error ? outcome : "the call succeeded");
  return outcome;
}

export async function eventually(holds: () => Promise<boolean>, seconds = 60): Promise<void> {
  for (const end = Date.now() + seconds * 1000; !(await holds());) {
    assert(Date.now() < end, `still false after ${seconds} s: ${holds.toString()}`);
    await sleep(100);
  }
}

/** A way to the gateway that a test can break. */
export async function relay(t: TestContext) {
  const gateway = new URL(`https://${setting("THIMBLE_ADDR")}`);
  const sockets = new Set<net.Socket>();
  const state = {
    address: "",
    isDown: false,
    refused: 0,
    cut: () => sockets.forEach((socket) => socket.destroy()),
  };
  const server = net.createServer((near) => {
    if (state.isDown) {
      state.refused++;
      return near.destroy();
    }
    const far = net.connect(Number(gateway.port), gateway.hostname);
    for (const socket of [near, far]) sockets.add(socket.setNoDelay().on("error", () => undefined));
    return near.pipe(far).pipe(near);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  state.address = `127.0.0.1:${(server.address() as net.AddressInfo).port}`;
  t.after(() => {
    server.close();
    state.cut();
  });
  return state;
}
