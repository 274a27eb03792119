"""The scenarios that every SDK passes, through the sync client and the async one."""

import asyncio
import inspect

import pytest

import thimble
from harness.sdk import POLICY, SCENARIOS, client
from harness.values import fields

RESULT = ("exit_code", "stdout", "stderr", "timed_out", "cancelled", "replayed", "edited_command")


async def settled(value):
    return await value if inspect.isawaitable(value) else value


class Runner:
    def __init__(self, tenant, kind, sandbox):
        self.tenant, self.approver = tenant, client(tenant, "approver", kind)
        self.boxes = {None: sandbox("scenario", client=client(tenant, kind=kind))}
        self.process = self.approval = self.snapshot = None

    async def run(self, steps):
        await settled(self.boxes[None].open())
        for step in steps:
            try:
                outcome = await self.perform(self.boxes[step.get("as")], step["op"], dict(step["args"]))
                got = {"result": {name: outcome[name] for name in step.get("result", {})}}
            except thimble.ThimbleError as error:
                got = {"error": error.reason}
                if isinstance(error, thimble.ApprovalRequired):
                    self.approval = error.approval_id
            assert got == ({"error": step["error"]} if "error" in step else {"result": step.get("result", {})}), step
        for used in (self.approver, self.boxes[None].client):
            await settled(used.disconnect())

    async def perform(self, box, op, args):
        match op:
            case "exec":
                return fields(await settled(box.exec(args.pop("argv", None) or args.pop("command"), **args)), *RESULT)
            case "stream":
                events = box.stream(**args)
                *pieces, result = [event async for event in events] if inspect.isasyncgen(events) else events
                texts = {name: "".join(p.text for p in pieces if p.stream == name) for name in ("stdout", "stderr")}
                return {**texts, "exit_code": result.exit_code}
            case "check":
                return fields(await settled(box.check(**args)), "verdict", "rule")
            case "start":
                self.process = await settled(box.start(**args))
            case "send" | "close_stdin" | "cancel":
                await settled(getattr(self.process, op)(**args))
            case "wait":
                return fields(await settled(self.process.wait()), *RESULT)
            case "write" | "move" | "delete":
                await settled(getattr(box.files, op)(**args))
            case "read":
                return {"content": await settled(box.files.read_text(**args))}
            case "edit":
                return fields(await settled(box.files.edit(**args)), "replacements")
            case "list":
                return {"paths": [entry.path for entry in await settled(box.files.list(**args))]}
            case "glob":
                return {"paths": [entry.path for entry in (await settled(box.files.glob(**args))).matches]}
            case "grep":
                found = (await settled(box.files.grep(**args))).matches
                return {"matches": [f"{match.path}:{match.line.number}:{match.line.text.decode()}" for match in found]}
            case "tools":
                return {"names": [tool.name for tool in await settled(box.tools())]}
            case "call_tool":
                return fields(await settled(box.call_tool(**args)), *RESULT)
            case "approve" | "reject":
                return fields(await settled(getattr(self.approver, op)(self.approval, **args)), "state", "command")
            case "snapshot":
                self.snapshot = await settled(box.snapshot())
            case "restore":
                await settled(box.restore(self.snapshot.id))
            case "scope":
                self.boxes["agent"] = await settled((await settled(box.scoped(**args))).open())
            case "replace":
                self.tenant.agent.CloseSession(thread=box.thread)
                self.tenant.open(box.thread)
            case "close":
                await settled(box.close())
            case _:
                raise NotImplementedError(op)


@pytest.mark.parametrize("scenario", SCENARIOS["scenarios"], ids=lambda scenario: scenario["name"])
@pytest.mark.parametrize(
    "classes", [(thimble.Client, thimble.Sandbox), (thimble.AsyncClient, thimble.AsyncSandbox)], ids=["sync", "async"]
)
def test_scenario(new_tenant, classes, scenario):
    asyncio.run(Runner(new_tenant(POLICY), *classes).run(scenario["steps"]))
