import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash, randomBytes, randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";

import * as thimble from "thimble";
import { AuditService } from "thimble/v1/audit";

import { approver, client, eventually, failure, open, relay, setting } from "./support.js";

const { Client } = thimble;
const box = await open();

const exists = (path: string) => async () => (await box.exec(["test", "-e", path])).exitCode === 0;
const until = (path: string) => `while [ ! -e ${path} ]; do sleep 0.05; done`;
const sha256 = (data: Uint8Array) => createHash("sha256").update(data).digest("hex");

test("a refusal has a class, a reason and the gateway's words", async () => {
  const denied = await failure(box.exec("git push"));
  assert(denied instanceof thimble.PolicyDeniedError && denied instanceof thimble.PermissionDeniedError);
  assert.deepEqual([denied.name, denied.metadata.rule], ["PolicyDeniedError", "no-push"]);
  assert.match(denied.message, /Pushing is left to a person\./);

  const missing = await failure(box.files.read("naïve 100%"));
  assert(missing instanceof thimble.FileNotFoundError);
  assert.match(missing.message, /naïve 100%/);
  assert((await failure(box.exec(""))) instanceof thimble.InvalidArgumentError);
  assert((await failure(box.exec("cat", { stdin: Buffer.alloc(17 << 20) }))) instanceof thimble.InvalidArgumentError);
  assert.equal((await failure(client.rpc.call(AuditService.method.listRecords, {}))).reason, "ROLE_REQUIRED");
  assert((await failure(new Client({ token: "thimble_wrong" }).sessions())) instanceof thimble.UnauthenticatedError);
});

test("a setting of the wrong shape is named", async () => {
  const wrong = await failure(client.open("misshapen", { egress: [{ hosts: ["example.com"] }] as never }));
  assert(wrong instanceof thimble.InvalidArgumentError);
  assert.match(wrong.message, /thimble\.v1\.Egress/);
});

test("a rate limit says how long to wait", async () => {
  const hasty = await box.scoped("hasty", { limits: { callsPerMinute: 1 } });
  const limited = await failure(Promise.all([hasty.exec("true"), hasty.exec("true"), hasty.exec("true")]));
  assert(limited instanceof thimble.RateLimitedError);
  assert(limited.retryAfter && limited.retryAfter <= 60);
});

test("wrong settings are explained, and an empty token does not fall back to the environment's", async () => {
  assert.throws(() => new Client({ token: "" }), /Give a credential/);
  assert.throws(() => new Client({ token: "two words" }), /characters that no token has/);
  assert.throws(() => new Client({ address: "http://localhost:1" }), /must be HOST:PORT/);
  assert.match((await failure(new Client({ tokenFile: "/none/token" }).sessions())).message, /\/none\/token/);
  assert.match((await failure(new Client({ caFile: "/none/ca" }).sessions())).message, /\/none\/ca/);
  assert.match((await failure(new Client({ caFile: setting("OTHER_CA_FILE") }).sessions())).message, /certificate/);
  assert((await failure(new Client({ tenant: "nobody" }).sessions())) instanceof thimble.ThimbleError);
});

test("a token file is read again when its token is refused, and when it has merely changed", async (t) => {
  const folder = mkdtempSync(join(tmpdir(), "thimble-"));
  t.after(() => rmSync(folder, { recursive: true }));
  const tokenFile = join(folder, "token");
  const rotating = new Client({ tokenFile });
  writeFileSync(tokenFile, "thimble_expired\n");
  assert.equal((await failure(rotating.sessions())).reason, "UNAUTHENTICATED");

  writeFileSync(tokenFile, `${setting("THIMBLE_TOKEN")}\n`);
  assert.equal((await failure(rotating.approvals())).reason, "ROLE_REQUIRED");

  writeFileSync(tokenFile, setting("THIMBLE_APPROVER_TOKEN"));
  await eventually(() => rotating.approvals().then(Array.isArray, () => false));
});

test("a command whose connection breaks runs once, and gives its result when the gateway is back", async (t) => {
  const way = await relay(t);
  const far = await new Client({ address: way.address }).open(box.thread);
  const result = far.exec(`echo ran >> once; ${until("once.go")}; cat once`);
  await eventually(exists("once"));
  way.isDown = true;
  way.cut();
  await eventually(() => Promise.resolve(way.refused > 1));
  await box.files.write("once.go", "");
  way.isDown = false;
  const { stdout, replayed } = await result;
  assert.deepEqual({ stdout, replayed }, { stdout: "ran\n", replayed: true });
});

test("a stream whose connection breaks gives each byte once, and splits no character", async (t) => {
  const way = await relay(t);
  const far = await new Client({ address: way.address }).open(box.thread);
  const seen = [];
  for await (const event of far.stream(`printf 'caf\\303'; ${until("stream.go")}; printf '\\251'`)) {
    seen.push(event.type === "stdout" ? event.text : event.type);
    if (seen.length === 2) {
      way.cut();
      await box.files.write("stream.go", "");
    }
  }
  assert.deepEqual(seen, ["started", "caf", "é", "result"]);
});

test("a stream that ends inside a character gives the same text as exec", async () => {
  let text = "";
  for await (const event of box.stream("printf 'a\\303'")) if (event.type === "stdout") text += event.text;
  assert.equal(text, "a\ufffd");
});

test("a call that may have had its effect is told apart from one that was never sent", async (t) => {
  const way = await relay(t);
  const far = await new Client({ address: way.address, retryFor: 0.2 }).open(box.thread);
  const lost = failure(far.exec(`echo > lost; ${until("lost.go")}`));
  await eventually(exists("lost"));
  way.isDown = true;
  way.cut();
  assert((await lost) instanceof thimble.OutcomeUnknownError);
  assert((await failure(far.exec("true"))) instanceof thimble.UnavailableError);
  await box.files.write("lost.go", "");

  way.isDown = false;
  async function* interrupted() {
    yield "part";
    await box.exec("true");
    way.cut();
    yield "rest";
  }
  assert((await failure(far.files.write("cut", interrupted()))) instanceof thimble.OutcomeUnknownError);
  assert.equal(await exists("cut")(), false);
});

test("leaving a stream, or aborting a call, ends its command", async () => {
  const started = [];
  for await (const event of box.stream("sleep 600")) {
    if (event.type === "started") started.push(event.process);
    break;
  }
  const abort = new AbortController();
  await assert.rejects(async () => {
    for await (const event of box.stream("sleep 600", { signal: abort.signal })) {
      if (event.type === "started") started.push(event.process);
      abort.abort(new Error("enough"));
    }
  }, /enough/);
  const stop = new AbortController();
  const stopped = assert.rejects(box.exec("echo > stopped; sleep 600", { signal: stop.signal }), /stop/);
  await eventually(exists("stopped"));
  stop.abort(new Error("stop"));
  await stopped;
  for (const { id, command } of await box.processes())
    if (/stopped.*sleep/s.test(command)) started.push(box.process(id));
  // Sooner than the gateway would end a command whose caller has gone.
  const ends = started.map(async (process) => (await process.wait({ signal: AbortSignal.timeout(20_000) })).cancelled);
  assert.deepEqual(await Promise.all(ends), [true, true, true]);
  await assert.rejects(box.exec("true", { signal: abort.signal }), /enough/);
});

test("a process is found again by its id, and read from an offset", async () => {
  const { id } = await box.start("printf 'abc\\377'");
  assert.deepEqual([...(await box.process(id).wait()).raw.stdout], [97, 98, 99, 255]);
  assert((await box.processes()).some((process) => process.id === id));
  const seen = [];
  for await (const event of box.process(id).output({ stdoutOffset: 2 })) {
    if (event.type === "stdout") seen.push(event.offset, ...event.data);
  }
  assert.deepEqual(seen, [2, 99, 255]);
});

test("large files go both ways, and an upload that fails changes nothing", async () => {
  const content = randomBytes(20 << 20);
  assert.equal((await box.files.write("/tmp/large", content)).sha256, sha256(content));
  assert.equal(sha256(await box.files.read("/tmp/large")), sha256(content));
  assert.equal((await failure(box.files.write("/tmp/large", content, { createOnly: true }))).reason, "FILE_EXISTS");

  await box.files.write("kept", Readable.from(["a", Buffer.from("b")]));
  async function* failing() {
    yield await Promise.resolve("c");
    throw new Error("the source failed");
  }
  await assert.rejects(box.files.write("kept", failing()), /the source failed/);
  assert.equal(await box.files.readText("kept"), "ab");
});

test("a directory is copied, and its changes come back as a patch that applies", async () => {
  const { files } = box;
  await files.write("tree/a", "one\n");
  await files.uploadDirectory("/tmp/copy/tree", await buffer(files.downloadDirectory("tree")));
  await files.mark();
  await files.edit("tree/a", "one", "two");
  await files.chmod("tree/a", 0o755);
  await files.applyPatch(await files.diff(), { directory: "/tmp/copy" });
  assert.equal(await files.readText("/tmp/copy/tree/a"), "two\n");
  assert.equal((await files.stat("/tmp/copy/tree/a")).info?.mode, 0o755);
});

test("a patch or an archive that lacks an unreadable file says so", async () => {
  const { files } = box;
  await files.mark();
  await box.exec("mkdir partial; echo a > partial/open; echo b > partial/closed; chmod 0 partial/closed");
  const { reason, message } = await failure(files.diff());
  assert.deepEqual([reason, message.endsWith("partial/closed")], ["PATCH_INCOMPLETE", true]);
  assert.match(String(await files.diff("", { allowPartial: true })), /partial\/open/);
  const archive = files.downloadDirectory("partial");
  await buffer(archive);
  assert.deepEqual(archive.transfer?.skipped, ["closed"]);
});

test("a command is undone, and the history is erased", async () => {
  const own = await open();
  const commandsOf = (step: thimble.Checkpoint | thimble.UndoResponse) => step.commands.map(({ command }) => command);
  assert((await failure(own.undo())) instanceof thimble.NoUndoPointError);
  await own.exec("echo one > note");
  const first = (await own.history()).at(-1);
  assert(first);
  await own.exec("echo two > note");
  assert.deepEqual((await own.history()).map(commandsOf), [[], ["echo one > note"], ["echo two > note"]]);

  const undone = await own.undo();
  assert.deepEqual([undone.checkpoint, commandsOf(undone)], [first.id, ["echo two > note"]]);
  assert.equal(await own.files.readText("note"), "one\n");
  await own.undo(undone.previous);
  assert.equal(await own.files.readText("note"), "two\n");

  const count = (await own.history()).length;
  assert.equal(await own.eraseHistory(), count - 1);
  assert.equal((await own.history()).length, 1);
  assert((await failure(own.undo(first.id))) instanceof thimble.CheckpointNotFoundError);
});

test("a snapshot is exported as a tar", async () => {
  const own = await open();
  await own.files.write("a", "in the workspace");
  await own.files.write("~/b", "at home");
  const { id } = await own.snapshot();
  const input = await buffer(client.exportSnapshot(id));
  const extract = (name: string) => execFileSync("tar", ["-xOf", "-", name], { input, encoding: "utf8" });
  assert.deepEqual(["workspace/a", "home/b"].map(extract), ["in the workspace", "at home"]);
});

test("a call can wait for an approver who watches", async () => {
  const result = box.exec("touch watched", { approvalWait: 60, intent: "To test." });
  for await (const { id, intent } of approver.watchApprovals({ thread: box.thread })) {
    assert.equal(intent, "To test.");
    await approver.approve(id);
    break;
  }
  assert.equal((await result).exitCode, 0);
});

test("leaving a block destroys only an ephemeral sandbox, and an earlier turn's incarnation is checked", async () => {
  const thread = randomUUID();
  const isOpen = async () => (await client.sessions()).some((session) => session.thread === thread);
  {
    await using kept = await client.open(thread, { incarnation: "of an earlier session" });
    assert((await failure(kept.exec("true"))) instanceof thimble.IncarnationChangedError);
    assert.equal((await kept.exec("true")).incarnation, kept.incarnation);
  }
  assert(await isOpen());
  {
    await using passing = await client.open(thread, { ephemeral: true });
    assert.equal(passing.created, false);
  }
  await eventually(async () => !(await isOpen()));
});

test("JSON.stringify takes whatever is returned or thrown, and 64-bit fields stay bigint", async () => {
  const parsed = (value: unknown) => JSON.parse(JSON.stringify(value)) as Record<string, unknown>;
  const result = await box.exec("printf hi | tee json", { reportChanges: true });
  const { stdout, stdoutBytes, raw } = parsed(result);
  assert.deepEqual(
    { stdout, stdoutBytes, raw },
    { stdout: "hi", stdoutBytes: "2", raw: { stdout: "aGk=", stderr: "" } },
  );
  assert.equal(structuredClone(result).stdoutBytes, 2n);

  const { files } = box;
  const archive = files.downloadDirectory("/home/sandbox");
  await buffer(archive);
  const values: unknown[] = [archive.transfer, (await files.stat("json")).info?.modifiedAt, box];
  for await (const event of box.stream("echo a")) values.push(event);
  values.push(await files.list(), await files.grep("hi", { path: "json" }), await files.write("json", "a"));
  values.push(await box.session(), await box.processes(), await box.check("ls"), await box.issueToken("json"));
  for (const value of values) assert.deepEqual(Object.keys(parsed(value)), Object.keys(value as object));

  const denied = await failure(box.exec("git push"));
  const { name, reason, message, metadata } = denied;
  assert.deepEqual(parsed(denied), { name, reason, message, metadata });
});

test("grants are given in part, listed and revoked, and so are tokens", async () => {
  const own = await open();
  const required = await failure(own.exec("touch a; ln -s a b", { env: { API_TOKEN: "hunter2hunter2" } }));
  const id = String(required.metadata.approval);
  const shown = await approver.approval(id);
  assert.deepEqual(shown.rules.map(({ rule }) => rule).sort(), ["linking", "touching"]);
  const revealed = await approver.approval(id, { reveal: true });
  assert.deepEqual([shown.env.API_TOKEN, revealed.env.API_TOKEN], ["[redacted]", "hunter2hunter2"]);

  await approver.approve(id, { forSession: true, rules: ["touching"] });
  await eventually(async () => (await approver.grants(own.thread))[0]?.id === id);
  await eventually(async () => (await own.check("touch c")).approval === id);
  assert.equal((await own.check("ln -s a c")).verdict, "ask");
  assert.deepEqual((await approver.revoke(id, { rules: ["touching"] })).grantedRules, []);
  await eventually(async () => (await own.check("touch c")).verdict === "ask");

  const isRefused = (helper: thimble.Sandbox) => () =>
    helper.exec("true").then(
      () => false,
      (error: unknown) => error instanceof thimble.UnauthenticatedError,
    );
  const first = await own.scoped("first");
  const second = await own.scoped("second");
  await own.revokeTokens("first");
  await eventually(isRefused(first));
  assert.equal(await isRefused(second)(), false);
  await approver.revokeTokens(own.thread);
  await eventually(isRefused(second));
});

test("a file call brings the notice of stopped processes, until a command has told it", async () => {
  const own = await open();
  await own.start("sleep 600");
  await own.suspend();
  await own.files.list();
  const { notices } = own;
  assert.notEqual(notices.length, 0);
  assert.deepEqual((await own.exec("true")).notices, notices);
  // That the agent was told is written down after the command's reply.
  await eventually(async () => {
    await own.files.list();
    return own.notices.length === 0;
  });
});
