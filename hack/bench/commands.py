"""The cost of a command."""

import http.client
import json
import os
import shutil
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import thimble
from harness import ROOT, Tenant, kubectl, run
from measuring import (
    DRIVER,
    drive,
    environment,
    in_turns,
    main_pid,
    median_time,
    new_tenant,
    p99,
    pod_name,
    process_status,
    settle,
)
from rows import Row

COMMANDS_PER_TURN = 500
DRIVER_IN_POD = "/tmp/driver"
# Takes a thread and a count. It runs twice that many commands, of which the first half warm up the JIT compiler.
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


def copy_driver(pod: str) -> None:
    kubectl("cp", shutil.which(DRIVER), f"{pod}:{DRIVER_IN_POD}")


def drive_in_pod(pod: str, *arguments: object) -> Any:
    """Runs the driver in a pod to which `copy_driver` has copied it."""
    return json.loads(kubectl("exec", pod, "--", DRIVER_IN_POD, *arguments).stdout)


def command_times(tenant: Tenant, thread: str, count: int) -> list[float]:
    return drive(tenant, "exec", thread, "echo hi", count)


def command_rate(tenant: Tenant, threads: list[str], seconds: int) -> float:
    return drive(tenant, "exec-rate", seconds, *threads)


def open_many(tenant: Tenant, count: int) -> list[str]:
    """Opens sessions all at once, and returns their threads."""
    errors = drive(tenant, "burst", "many", tenant.id, count)["errors"]
    assert not errors, errors
    return [f"many-{number}" for number in range(count)]


def wake_ups(pid: int) -> int:
    return sum(process_status(task)["voluntary_ctxt_switches"] for task in os.listdir(f"/proc/{pid}/task"))


def measure() -> Iterator[Row]:
    with new_tenant() as tenant:
        box = tenant.open()
        pod = pod_name(tenant, box)
        daemon = main_pid(tenant.pod_of(box.session.name))
        settle()
        resident = process_status(daemon)["VmRSS"] / 1024
        yield Row("The daemon's memory, idle in a new sandbox", resident, "MiB", at_most=8)

        copy_driver(pod)
        spawns = []
        times = []
        # In turns, so that a change in the host's load affects both alike.
        for _ in range(4):
            spawns += drive_in_pod(pod, "spawn", COMMANDS_PER_TURN)
            times += command_times(tenant, box.thread, COMMANDS_PER_TURN)
        p50 = median(times)
        yield Row("`Exec` of `echo hi`, p50", p50, "ms", median(spawns), "a bare spawn", at_most=3)
        pods_exec = median(drive(tenant, "pods-exec", pod, 50))
        yield Row("`Exec` of `echo hi`, p50", p50, "ms", pods_exec, "`pods/exec`", at_most=0.05)
        yield Row("`Exec` of `echo hi`, p99", p99(times), "ms", p50, "its p50", at_most=3)

        yield from measure_idle(daemon)

        threads = open_many(tenant, 50)
        settle()
        spawn_rate, rate = in_turns(
            7,
            lambda: drive_in_pod(pod, "spawn-rate", 2),
            lambda: command_rate(tenant, threads, seconds=3),
        )
        yield Row("Commands a second, over 50 sessions", rate, "/s", spawn_rate, "bare spawns", at_least=0.4)


def measure_idle(daemon: int) -> Iterator[Row]:
    # Lets any timer that the last command started run out.
    time.sleep(12)
    before = wake_ups(daemon)
    time.sleep(10)
    status = process_status(daemon)
    yield Row("The daemon's memory, idle after 2,000 commands", status["VmRSS"] / 1024, "MiB", at_most=8)
    yield Row("The part of that which is not pages of its binary", status["RssAnon"] / 1024, "MiB")
    yield Row("The idle daemon's wake-ups in 10 s", wake_ups(daemon) - before, "", at_most=0)


def mcp_caller(tenant: Tenant, thread: str) -> Callable[[], None]:
    """A function that runs `echo hi` as an MCP tool, always on the same connection."""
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
        connection.request("POST", f"/mcp?thread={thread}", body, headers)
        assert b"hi\\n" in connection.getresponse().read()

    return call_tool


def typescript_times(tenant: Tenant, thread: str, count: int) -> list[float]:
    command = ("node", "--input-type=module", "-e", NODE_CLIENT, thread, count)
    return json.loads(run(*command, env=environment(tenant), cwd=ROOT / "sdk/typescript").stdout)


def measure_clients() -> Iterator[Row]:
    with new_tenant() as tenant:
        box = tenant.open()
        settle()
        sandbox = thimble.Sandbox(box.thread, client=thimble.Client(token=tenant.keys["agent"])).open()
        call_tool = mcp_caller(tenant, box.thread)
        clients = {
            "Python": lambda: median_time(lambda: sandbox.exec("echo hi"), COMMANDS_PER_TURN),
            "TypeScript": lambda: median(typescript_times(tenant, box.thread, COMMANDS_PER_TURN)),
            "MCP, by a plain HTTP client": lambda: median_time(call_tool, COMMANDS_PER_TURN),
        }

        def rust_client() -> float:
            return median(command_times(tenant, box.thread, COMMANDS_PER_TURN))

        rust, *others = in_turns(7, rust_client, *clients.values())
        for client, p50 in zip(clients, others, strict=True):
            yield Row(f"`Exec` from {client}, p50", p50, "ms", rust, "the Rust client", at_most=1, by_difference=True)

        pod = pod_name(tenant, box)
        thimble_exec = median_time(lambda: tenant.cli("exec", box.thread, "--", "echo", "hi"), 50)
        kubectl_exec = median_time(lambda: kubectl("exec", pod, "--", "echo", "hi"), 20)
        yield Row("`thimble exec`", thimble_exec, "ms", kubectl_exec, "`kubectl exec`")
