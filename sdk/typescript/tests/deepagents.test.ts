import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, type BaseMessage, ToolMessage } from "@langchain/core/messages";
import { Command, MemorySaver } from "@langchain/langgraph";
import { createDeepAgent } from "deepagents";
import { tool } from "langchain";
import { Client } from "thimble";
import { type ReviewRequest, ThimbleBackend } from "thimble/deepagents";

import { approver, client, eventually, failure, setting } from "./support.js";

type Call = [name: string, args: Record<string, unknown>];

/** Makes the tool calls that the user's message lists, all at once, and then stops. */
class Scripted extends BaseChatModel {
  _llmType() {
    return "scripted";
  }

  override bindTools = () => this;

  _generate(messages: BaseMessage[]) {
    const last = messages.at(-1);
    const calls = last?.type === "human" ? (JSON.parse(last.text) as Call[]) : [];
    const tool_calls = calls.map(([name, args]) => ({ name, args, id: randomUUID() }));
    return Promise.resolve({ generations: [{ text: "", message: new AIMessage({ content: "", tool_calls }) }] });
  }
}

const backend = new ThimbleBackend();
const approverToken = setting("THIMBLE_APPROVER_TOKEN");
// Later backends have no approver.
delete process.env.THIMBLE_APPROVER_TOKEN;
const thread = randomUUID();
const box = await backend.sandbox(thread);
const execute = (command: string): Call => ["execute", { command }];
const exists = async (path: string) => (await box.exec(["test", "-e", path])).exitCode === 0;

function agentOn(backend: ThimbleBackend, checkpointer?: MemorySaver) {
  const executeEach = async (input: unknown) => {
    const codes = [];
    for (const command of (input as { commands: string[] }).commands)
      codes.push((await backend.execute(command)).exitCode);
    return codes.join(" ");
  };
  const schema = { type: "object", properties: { commands: { type: "array" } } } as const;
  const tools = [tool(executeEach, { name: "execute_each", description: "Makes several calls in one task.", schema })];
  return createDeepAgent({ model: new Scripted({}), tools, backend, checkpointer });
}

/**
 * A conversation. Each turn gives the interrupts that it ended with, and the results of its tools.
 * With `restarts`, a new backend serves each turn, as another replica would.
 */
function chat({ using = backend, id = thread, canPause = true, restarts = false } = {}) {
  const checkpointer = canPause ? new MemorySaver() : undefined;
  const turn = async (input: Parameters<ReturnType<typeof agentOn>["invoke"]>[0]) => {
    const agent = agentOn(restarts ? new ThimbleBackend({ approver }) : using, checkpointer);
    const state = await agent.invoke(input, { configurable: { thread_id: id } });
    const { messages } = state;
    const recent = messages.slice(messages.findLastIndex(({ type }) => type === "human"));
    return {
      asked: (state.__interrupt__ ?? []) as unknown as { id: string; value: ReviewRequest }[],
      said: recent.flatMap((message) => (ToolMessage.isInstance(message) ? [message.text] : [])).join("\n"),
    };
  };
  return {
    call: (...calls: Call[]) => turn({ messages: [{ role: "user", content: JSON.stringify(calls) }] }),
    resume: (resume: unknown) => turn(new Command({ resume })),
  };
}

test("an ask pauses the graph with its details, and approving runs the command once", async () => {
  const { call, resume } = chat();
  const command = "touch approved && echo ran >> approved";
  const request = (await call(execute(command))).asked[0]?.value;
  const [pending] = await approver.approvals({ thread });
  assert(request && pending);
  assert.deepEqual(request.actionRequests, [
    {
      name: "execute",
      args: { command },
      description: `${pending.command}\n${pending.policy}/touching: ${pending.reason}`,
    },
  ]);
  assert.deepEqual([request.approval.id, request.approval.rule], [pending.id, "touching"]);
  assert.equal(await exists("approved"), false);

  const resumed = await resume({ decisions: [{ type: "approve", onBehalfOf: "user-1" }] });
  assert.deepEqual(resumed, { asked: [], said: "\n[Command succeeded with exit code 0]" });
  assert.equal(await box.files.readText("approved"), "ran\n");
  const { state, onBehalfOf } = await approver.approval(pending.id);
  assert.deepEqual({ state, onBehalfOf }, { state: "Used", onBehalfOf: "user-1" });
});

test("an edit runs in place of the command, unless the policy denies it", async () => {
  const { call, resume } = chat();
  const edit = (command: string) => ({
    decisions: [{ type: "edit", editedAction: { name: "execute", args: { command } } }],
  });
  await call(execute("touch original"));
  assert.match((await resume(edit("git push"))).said, /Pushing is left to a person.*exit code 126/s);
  await call(execute("touch original"));
  assert.match((await resume(edit("touch edited"))).said, /an approver ran this instead: touch edited.*exit code 0/s);
  assert.deepEqual([await exists("original"), await exists("edited")], [false, true]);
});

test("a malformed answer asks again, and a rejection reaches the model", async () => {
  const { call, resume } = chat();
  await call(execute("touch rejected"));
  for (const answer of ["yes", { type: "edit", editedAction: { args: { command: "" } } }]) {
    assert.match((await resume(answer)).asked[0]?.value.actionRequests[0].description ?? "", /Resume with/);
  }
  const { said } = await resume({ decisions: [{ type: "reject", message: "Not today." }] });
  assert.match(said, /rejected.*Not today\..*exit code 126/s);
  assert.equal(await exists("rejected"), false);
});

test("commands asked for together are each decided by their interrupt's id", async () => {
  const { call, resume } = chat();
  const { asked } = await call(execute("touch yes"), execute("touch no"), execute("echo ran >> unasked"));
  const verdict = ({ approval }: ReviewRequest) => ({ type: approval.command === "touch yes" ? "approve" : "reject" });
  assert.equal(asked.length, 2);
  await resume(Object.fromEntries(asked.map(({ id, value }) => [id, verdict(value)])));
  assert.deepEqual([await exists("yes"), await exists("no")], [true, false]);
  assert.equal(await box.files.readText("unasked"), "ran\n");
});

const filesOf = async (id: string) => (await (await backend.sandbox(id)).exec("ls")).stdout.split("\n").slice(0, -1);

/** Grants the rule `touching` to a thread, behind the back of its graph. */
async function grantTouching(id: string): Promise<void> {
  const sandbox = await backend.sandbox(id);
  const { metadata } = await failure(sandbox.exec("touch /tmp/other"));
  await approver.approve(String(metadata.approval), { forSession: true });
  await eventually(() => sandbox.exec("touch /tmp/any").then(Boolean, () => false));
}

test("a rejection stands in another process, for a sub-agent's call too", async () => {
  const helper: Call = [
    "task",
    { subagent_type: "general-purpose", description: JSON.stringify([execute("touch a")]) },
  ];
  for (const first of [execute("touch a"), helper]) {
    const id = randomUUID();
    const { call, resume } = chat({ id, restarts: true });
    const { asked } = await call(first);
    await grantTouching(id);
    assert.deepEqual((await resume({ type: "reject" })).asked, []);
    assert.deepEqual(await filesOf(id), []);
    assert.equal((await approver.approval(String(asked[0]?.value.approval.id))).state, "Rejected");
  }
});

test("the command that a person replaced does not run, even if nobody can pass the edit on", async () => {
  const id = randomUUID();
  const { call, resume } = chat({ id, using: new ThimbleBackend() });
  await call(execute("touch original"));
  await grantTouching(id);
  const { said } = await resume({ type: "edit", editedAction: { args: { command: "touch edited" } } });
  assert.match(said, /needs a person's approval.*exit code 126/s);
  assert.deepEqual(await filesOf(id), []);
});

test("one call's answer is not taken for another's in the same tool", async () => {
  const id = randomUUID();
  const { call, resume } = chat({ id });
  await call(["execute_each", { commands: ["true", "touch a", "ln -s a b"] }]);
  assert.equal((await resume({ type: "approve", forSession: true })).asked[0]?.value.approval.command, "ln -s a b");
  assert.equal((await resume({ type: "reject" })).said, "0 0 126");
  assert.deepEqual(await filesOf(id), ["a"]);
});

test("a call that its person rejected cannot be repeated on someone else's approval", async () => {
  const id = randomUUID();
  const { call, resume } = chat({ id });
  const { asked } = await call(execute("touch a"));
  await approver.approve(String(asked[0]?.value.approval.id));
  await resume({ type: "reject" });
  await call(execute("touch a"));
  assert.deepEqual(await filesOf(id), []);
});

test("a person sees every rule that asked, and can grant some", async () => {
  const id = randomUUID();
  const { call, resume } = chat({ id });
  const { asked } = await call(execute("touch a; ln -s a b"));
  const description = asked[0]?.value.actionRequests[0].description ?? "";
  assert.match(description, /\/touching: .*It makes a file/);
  assert.match(description, /\/linking: .*It makes a link/);
  await resume({ type: "approve", forSession: true, rules: [] });
  await call(execute("touch c; ln -s c d"));
  await resume({ type: "approve", forSession: true, rules: ["touching"] });
  const granted = (await approver.grants(id)).flatMap(({ grantedRules }) => grantedRules);
  assert.match(granted.join(), /^[^,]+\/touching$/);
});

test("a tilde reaches the gateway as it is", async () => {
  const id = randomUUID();
  await chat({ id }).call(["write_file", { file_path: "~/notes.md", content: "a" }]);
  assert.equal(await (await backend.sandbox(id)).files.readText("/home/sandbox/notes.md"), "a");
  assert.deepEqual(await filesOf(id), []);
});

test("a rejection stands though its rule was approved for the session meanwhile", async () => {
  const id = randomUUID();
  const { call, resume } = chat({ id, restarts: true });
  const { asked } = await call(execute("touch a"), execute("touch b"));
  const idOf = (command: string) => String(asked.find(({ value }) => value.approval.command === command)?.id);
  await resume({ [idOf("touch a")]: { type: "approve", forSession: true } });
  assert.match((await resume({ [idOf("touch b")]: { type: "reject" } })).said, /rejected.*exit code 126/s);
  assert.equal((await (await backend.sandbox(id)).exec("ls")).stdout, "a\n");
});

test("the environment's approver uses the gateway and the CA of the given client", async (t) => {
  const [given, variables] = [new Client(), process.env];
  t.after(() => (process.env = variables));
  process.env = { ...variables, THIMBLE_APPROVER_TOKEN: approverToken, THIMBLE_CA_FILE: setting("OTHER_CA_FILE") };
  const { call, resume } = chat({ using: new ThimbleBackend({ client: given }) });
  await call(execute("touch given"));
  assert.match((await resume({ type: "approve" })).said, /exit code 0/);
});

test("with no approver's credential, a resume approves nothing, and a person's decision counts", async () => {
  const { call, resume } = chat({ using: new ThimbleBackend() });
  await call(execute("touch outside"));
  assert.match((await resume({ type: "approve" })).said, /needs a person's approval.*exit code 126/s);
  const { asked } = await call(execute("touch outside"));
  await approver.approve(String(asked[0]?.value.approval.id));
  assert.match((await resume({ type: "approve" })).said, /exit code 0/);
});

test("a denial, and an ask in a graph that cannot pause, are results and not exceptions", async () => {
  const { call } = chat({ canPause: false });
  assert.match((await call(execute("git push"))).said, /Pushing is left to a person.*exit code 126/s);
  assert.match((await call(execute("touch unpaused"))).said, /needs a person's approval.*exit code 126/s);
});

test("a large result is saved outside the workspace, where the model's tools find it", async () => {
  const { call } = chat();
  const path = /\/large_tool_results\/[\w-]+\.txt/.exec((await call(execute("seq 20000"))).said)?.[0];
  assert.match((await call(["read_file", { file_path: path, offset: 12344, limit: 1 }])).said, /^12345$/m);
  assert.match((await call(["grep", { pattern: "19999", path: "/large_tool_results/" }])).said, /19999/);
  assert.equal((await box.exec("find . -name '*.txt'")).stdout, "");
});

test("each thread has its own sandbox, and one that has ended is replaced, with word of the loss", async () => {
  const id = randomUUID();
  const { call } = chat({ id });
  await call(["write_file", { file_path: "/workspace/mine", content: "x" }]);
  assert.equal((await call(["ls", {}])).said, "/workspace/mine (1 bytes)");
  assert.equal(await exists("mine"), false);
  await (await client.open(id)).close();
  assert.match((await call(execute("ls"))).said, /files were lost.*exit code 125/s);
  assert.equal((await call(execute("ls"))).said, "\n[Command succeeded with exit code 0]");
});

test("a sub-agent's backend is narrower, and renews its token", async () => {
  const { call } = chat({ using: backend.scoped("reviewer", { restrict: ["readonly"], ttl: "3s" }) });
  assert.match((await call(execute("mkdir reviewed"))).said, /exit code 126/);
  await sleep(4000);
  assert.equal((await call(execute("pwd"))).said, "/workspace\n\n[Command succeeded with exit code 0]");
});

test("a sub-agent hears of lost files once, whether or not its parent has", async () => {
  const id = randomUUID();
  const parent = new ThimbleBackend({ thread: id });
  const helper = parent.scoped("helper", { ttl: "2s" });
  const hears = async (who: ThimbleBackend) => (await who.execute("true")).output.includes("files were lost");
  assert.equal(await hears(helper), false);
  await (await client.open(id)).close();
  assert.deepEqual([await hears(parent), await hears(helper), await hears(helper)], [true, true, false]);
  await (await client.open(id)).close();
  assert.equal(await hears(helper), true);
  await sleep(3000);
  assert.equal(await hears(helper), false);
});

test("a search that could not look everywhere says so", async () => {
  const fixed = new ThimbleBackend({ thread });
  await box.exec("mkdir -p /tmp/partial/closed; chmod 0 /tmp/partial/closed");
  const results = [await fixed.glob("**", "/tmp/partial"), await fixed.grep("x", "/tmp/partial")];
  assert.deepEqual(
    results.map(({ truncated }) => truncated),
    [true, true],
  );
});

test("file operations speak the protocol's dialect", async () => {
  const fixed = new ThimbleBackend({ thread });
  const root = "/tmp/dialect";
  const names = ({ files }: { files?: { path: string }[] }) => files?.map(({ path }) => path);
  await fixed.write(`${root}/a.py`, "one\ntwo\nthree");
  await fixed.write(`${root}/sub/b.py`, "t.o\n");
  await fixed.write(`${root}/sub/c.png`, "AAEC");

  assert.deepEqual(names(await fixed.ls(root)), [`${root}/a.py`, `${root}/sub/`]);
  assert.deepEqual(names(await fixed.glob("*", root)), ["a.py", "sub"]);
  assert.deepEqual(names(await fixed.glob("**/*.py", root)), ["a.py", "sub/b.py"]);
  assert.deepEqual(await fixed.grep("t.o", root, "*.py"), {
    matches: [{ path: `${root}/sub/b.py`, line: 1, text: "t.o" }],
    truncated: false,
  });
  const page = { mimeType: "text/plain", totalLines: 3, startLine: 2 };
  assert.deepEqual(await fixed.read(`${root}/a.py`, 1, 1), { ...page, content: "two\n", endLine: 2, nextOffset: 2 });
  assert.deepEqual(await fixed.read(`${root}/a.py`, 1), {
    ...page,
    content: "two\nthree",
    endLine: 3,
    nextOffset: undefined,
  });
  assert.deepEqual(await fixed.read(`${root}/sub/c.png`), { content: Buffer.of(0, 1, 2), mimeType: "image/png" });
  assert.equal((await fixed.edit(`${root}/a.py`, "t", "T", true)).occurrences, 2);
  assert.equal((await fixed.readRaw(`${root}/a.py`)).data?.content, "one\nTwo\nThree");

  const uploads = await fixed.uploadFiles([
    [`${root}/up`, Buffer.of(255)],
    ["/etc/up", Buffer.of(255)],
  ]);
  assert.deepEqual(
    uploads.map(({ error }) => error),
    [null, "permission_denied"],
  );
  assert.deepEqual(await fixed.downloadFiles([`${root}/up`, `${root}/none`, root]), [
    { path: `${root}/up`, content: Buffer.of(255), error: null },
    { path: `${root}/none`, content: null, error: "file_not_found" },
    { path: root, content: null, error: "is_directory" },
  ]);
  assert.deepEqual(await fixed.delete(root), { path: root, filesUpdate: null });
  assert.deepEqual(Object.keys(await fixed.ls(root)), ["error"]);
  await assert.rejects(backend.execute("true"), /Name a thread/);
});
