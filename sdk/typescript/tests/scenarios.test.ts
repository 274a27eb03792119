// The scenarios that every SDK must pass.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { ApprovalRequiredError, Client, type Process, type Sandbox } from "thimble";

import { approver, client, failure, open } from "./support.js";

type Text = "command" | "data" | "path" | "content" | "old" | "new" | "pattern" | "source" | "destination" | "name";
type Args = Record<Text | "agent", string> & {
  argv?: string[];
  arguments?: Record<string, unknown>;
  restrict?: string[];
};

interface Step {
  op: string;
  args: object;
  as?: string;
  result?: object;
  error?: string;
}

const file = new URL("../../../scenarios.json", import.meta.url);
const { scenarios } = JSON.parse(readFileSync(file, "utf8")) as { scenarios: { name: string; steps: Step[] }[] };

const camel = (name: string) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
const respelled = (fields: object) =>
  Object.fromEntries(Object.entries(fields).map(([k, v]) => [camel(k), v as unknown]));
const paths = (entries: { path: string }[]) => ({ paths: entries.map(({ path }) => path) });

class Run {
  process!: Process;
  scoped!: Sandbox;
  approval = "";
  snapshot = "";

  operations(box: Sandbox, args: Args): Record<string, () => Promise<unknown>> {
    const { files } = box;
    const options: object = args;
    return {
      exec: () => box.exec(args.argv ?? args.command, options),
      stream: async () => {
        const seen = { stdout: "", stderr: "", exitCode: NaN };
        for await (const event of box.stream(args.command)) {
          if (event.type === "result") seen.exitCode = event.result.exitCode;
          else if (event.type !== "started") seen[event.type] += event.text;
        }
        return seen;
      },
      check: () => box.check(args.command),
      start: async () => (this.process = await box.start(args.command, options)),
      send: () => this.process.send(args.data),
      close_stdin: () => this.process.closeStdin(),
      cancel: () => this.process.cancel(),
      wait: () => this.process.wait(),
      write: () => files.write(args.path, args.content),
      read: async () => ({ content: await files.readText(args.path) }),
      edit: async () => ({
        replacements: Number((await files.edit(args.path, args.old, args.new, options)).replacements),
      }),
      list: async () => paths(await files.list(args.path)),
      glob: async () => paths((await files.glob(args.pattern, options)).matches),
      grep: async () => ({
        matches: (await files.grep(args.pattern, options)).matches.map(({ path, line }) =>
          [path, line?.number, new TextDecoder().decode(line?.text)].join(":"),
        ),
      }),
      move: () => files.move(args.source, args.destination),
      delete: () => files.delete(args.path, options),
      tools: async () => ({ names: (await box.tools()).map(({ name }) => name) }),
      call_tool: () => box.callTool(args.name, args.arguments),
      approve: () => approver.approve(this.approval, options),
      reject: () => approver.reject(this.approval, options),
      snapshot: async () => (this.snapshot = (await box.snapshot()).id),
      restore: () => box.restore(this.snapshot),
      scope: async () => {
        const { token } = await box.issueToken(args.agent, { restrict: args.restrict });
        this.scoped = await new Client({ token }).open(box.thread);
      },
      replace: async () => {
        await (await client.open(box.thread)).close();
        await client.open(box.thread);
      },
      close: () => box.close(),
    };
  }

  async step(box: Sandbox, step: Step): Promise<void> {
    const operation = this.operations(step.as ? this.scoped : box, respelled(step.args) as Args)[step.op];
    assert(operation, `no such operation: ${step.op}`);
    if (step.error) {
      const error = await failure(operation());
      assert.equal(error.reason, step.error);
      if (error instanceof ApprovalRequiredError) this.approval = error.approvalId;
    } else {
      const [outcome, wanted] = [(await operation()) as Record<string, unknown>, respelled(step.result ?? {})];
      assert.deepEqual(Object.fromEntries(Object.keys(wanted).map((key) => [key, outcome[key]])), wanted);
    }
  }
}

for (const { name, steps } of scenarios) {
  test(name, async () => {
    const [run, box] = [new Run(), await open()];
    for (const step of steps) {
      await run.step(box, step).catch((cause: unknown) => {
        throw new Error(JSON.stringify(step), { cause });
      });
    }
  });
}
