"""The cost of a command."""

import http.client
import json
import os
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

import thimble
from harness import ROOT, kubectl, run
from measuring import (
    DRIVER,
    Row,
    drive,
    environment,
    in_turns,
    median,
    new_tenant,
    p99,
    pid_in,
    settle,
    status_of,
    timed,
    typical,
)

COUNT = 2000
NODE_CLIENT = """
import { Client } from "thimble";
const box = await new Client().open(process.argv[1]);
const times = [];
for (let run = 0; run < 2 * Number(process.argv[2]); run++) {
  const began = performance.now();
  await box.exec("echo hi");
  times.push(performance.now() - began);
}
console.log(JSON.stringify(times.slice(times.length / 2)));
"""


def measure() -> Iterator[Row]:
    with new_tenant() as tenant:
        box = tenant.open()
        pod = tenant.pod_of(box.session.name)
        name = pod["metadata"]["name"]
        daemon = pid_in(pod)
        settle()
        yield Row("`thimbled` idle in a new sandbox, resident", status_of(daemon)["VmRSS"] / 1024, "MiB", at_most=8)
        spawns, times = [], []
        kubectl("cp", DRIVER, f"{name}:/tmp/driver")
        # In turns, so that a slow spell of the machine falls on both.
        for _ in range(4):
            spawns += json.loads(kubectl("exec", name, "--", "/tmp/driver", "spawn", COUNT // 4).stdout)
            times += drive(tenant, "exec", box.thread, "echo hi", COUNT // 4)
        p50 = median(times)
        yield Row("`Exec` of `echo hi`, p50", p50, "ms", median(spawns), "a bare spawn", at_most=3)
        yield Row("the same", p50, "ms", median(drive(tenant, "pods-exec", name, 50)), "`pods/exec`", at_most=0.05)
        yield Row("the same, p99", p99(times), "ms", p50, "its p50", at_most=3)

        time.sleep(12)

        def switches() -> int:
            return sum(status_of(task)["voluntary_ctxt_switches"] for task in os.listdir(f"/proc/{daemon}/task"))

        before = switches()
        time.sleep(10)
        yield Row("`thimbled` idle after those, resident", status_of(daemon)["VmRSS"] / 1024, "MiB", at_most=8)
        yield Row("of which not pages of its binary", status_of(daemon)["RssAnon"] / 1024, "MiB")
        yield Row("`thimbled` idle, wake-ups in 10 s", switches() - before, "", at_most=0)

        assert not drive(tenant, "burst", "many", tenant.id, 50)["errors"]
        settle()
        bare, rate = in_turns(
            7,
            lambda: json.loads(kubectl("exec", name, "--", "/tmp/driver", "spawn-rate", 2).stdout),
            lambda: drive(tenant, "exec-rate", 3, *(f"many-{number}" for number in range(50))),
        )
        yield Row("Commands over 50 sessions", rate, "/s", bare, "bare spawns", at_least=0.4)


def measure_clients() -> Iterator[Row]:
    with new_tenant() as tenant:
        box, variables = tenant.open(), environment(tenant)
        settle()
        sandbox = thimble.Sandbox(box.thread, client=thimble.Client(token=tenant.keys["agent"])).open()
        script = ("--input-type=module", "-e", NODE_CLIENT, box.thread, COUNT // 4)
        trust = ssl.create_default_context(cafile=Path(os.environ["THIMBLE_CA_FILE"]))
        connection = http.client.HTTPSConnection(os.environ["THIMBLE_ADDR"], context=trust)
        call = {"name": "run_command", "arguments": {"command": "echo hi"}}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}).encode()
        headers = {
            "Authorization": f"Bearer {tenant.keys['agent']}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": "2025-11-25",
        }

        def call_tool() -> None:
            connection.request("POST", f"/mcp?thread={box.thread}", body, headers)
            assert b"hi\\n" in connection.getresponse().read()

        clients = {
            "Python": lambda: typical(lambda: sandbox.exec("echo hi"), COUNT // 4),
            "TypeScript": lambda: median(
                json.loads(run("node", *script, env=variables, cwd=ROOT / "sdk/typescript").stdout)
            ),
            "MCP, by a plain HTTP client": lambda: typical(call_tool, COUNT // 4),
        }
        rust, *others = in_turns(
            7, lambda: median(drive(tenant, "exec", box.thread, "echo hi", COUNT // 4)), *clients.values()
        )
        for client, p50 in zip(clients, others, strict=True):
            yield Row(f"`Exec` from {client}, p50", p50, "ms", rust, "the Rust client", at_most=1, over=True)
        name = tenant.pod_of(box.session.name)["metadata"]["name"]
        ours = median(timed(lambda: tenant.cli("exec", box.thread, "--", "echo", "hi")) for _ in range(50))
        yield Row(
            "`thimble exec`",
            ours,
            "ms",
            typical(lambda: kubectl("exec", name, "--", "echo", "hi"), 20),
            "`kubectl exec`",
        )
