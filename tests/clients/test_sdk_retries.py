"""Both SDKs repeat the same calls after the same failures, and outlast any number of broken connections."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

import thimble
from harness import eventually, install
from harness.api import METHODS
from harness.mock_gateway import MockGateway
from harness.sdk import Relay, client, node

each_sdk = pytest.mark.parametrize("sdk", ["python", "typescript"])

IDEMPOTENT = """
    GetSession ListSessions ListBlockedHosts ListSnapshots Check ListProcesses WaitProcess AttachProcess ListTools
    Stat List Read Download Glob Grep DownloadDirectory Diff ListApprovals WatchApprovals GetApproval ListGrants
    ListRecords FollowRecords VerifyRecords GetReport OpenSession UpdateSession CloseSession KeepAlive IssueToken
    RevokeTokens SetCredential MakeDirectory Chmod ResetBreaker Write Upload ExportSnapshot ListHistory EraseHistory
"""
COMMANDS = "Exec ExecStream StartProcess CallTool"
OTHERS = """
    ControlProcess Edit ApplyPatch Move Delete UploadDirectory Mark TakeSnapshot RestoreSnapshot DeleteSnapshot
    DecideApproval RevokeApproval PurgeTenant Undo
"""
# A method, its request, and whether that is idempotent.
CALLS = [
    *((method, {}, True) for method in IDEMPOTENT.split()),
    *((method, {"requestId": "once"}, True) for method in COMMANDS.split()),
    *((method, {}, False) for method in [*COMMANDS.split(), *OTHERS.split()]),
    *(
        (method, condition, False)
        for method in ("Write", "Upload")
        for condition in ({"append": True}, {"createOnly": True}, {"expectedSha256": "00"})
    ),
    ("ControlProcess", {"control": {"cancel": True}}, True),
    ("ControlProcess", {"control": {"resize": {"rows": 1}}}, True),
    ("ControlProcess", {"control": {"signal": 2}, "requestId": "once"}, False),
]
MAKE_CALLS = """
import { fromJson } from "@bufbuild/protobuf";
import { Client } from "thimble";

const names = ["approvals", "audit", "exec", "files", "sessions", "storage"];
const modules = await Promise.all(names.map((name) => import(`thimble/v1/${name}`)));
const methods = modules.flatMap(Object.values).flatMap((item) => (item.kind === "service" ? item.methods : []));
const { rpc } = new Client({ retryFor: Number(process.env.RETRY_FOR) });
async function make([name, fields]) {
  const method = methods.find((method) => method.name === name);
  const request = fromJson(method.input, fields);
  if (method.methodKind === "server_streaming") for await (const _ of rpc.stream(method, request));
  else await rpc.call(method, method.methodKind === "unary" ? request : [request]);
}
const outcomes = JSON.parse(process.env.CALLS).map((call) => make(call).then(() => "OK", (error) => error.reason));
console.log(JSON.stringify(await Promise.all(outcomes)));
"""


def outcome_of(action, *args):
    try:
        action(*args)
    except thimble.ThimbleError as error:
        return error.reason
    return "OK"


def make_calls(sdk, gateway, calls, retry_for=30):
    """Gives the outcome of each method and request."""
    if sdk == "typescript":
        return node(MAKE_CALLS, CALLS=json.dumps(calls), RETRY_FOR=str(retry_for), **gateway.variables())

    def make(name, fields):
        method = METHODS[name]
        request = ParseDict(fields, GetMessageClass(method.input_type)())
        reply = GetMessageClass(method.output_type)
        if method.server_streaming:
            return list(caller.stream(name, request, reply))
        return caller.call(name, [request] if method.client_streaming else request, reply)

    with gateway.client(retry_for=retry_for) as caller, ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda call: outcome_of(make, *call), calls))


def fail(attempt, failure):
    """The reasons and the text mislead, since only the code and `retry` may count."""
    if failure == "broken":
        attempt.context.abort(grpc.StatusCode.UNAVAILABLE, "failed to connect to all addresses: Hostname Verification")
    elif failure == "unmarked":
        attempt.refuse("SUSPENDING")
    elif failure == "limited":
        attempt.refuse("RATE_LIMITED", grpc.StatusCode.RESOURCE_EXHAUSTED)
    else:
        attempt.refuse("NEW_REASON", retry=failure)


def test_the_table_has_every_method_that_the_sdks_reach():
    assert {method for method, _, _ in CALLS} == METHODS.keys() - {"Interact", "Forward"}


@each_sdk
@pytest.mark.parametrize(
    ("failure", "if_idempotent", "otherwise"),
    [
        ("always", "OK", "OK"),
        ("if_idempotent", "OK", "NEW_REASON"),
        ("broken", "OK", "OUTCOME_UNKNOWN"),
        ("unmarked", "SUSPENDING", "SUSPENDING"),
    ],
)
def test_the_gateway_says_which_calls_are_repeated(tmp_path, sdk, failure, if_idempotent, otherwise):
    calls = [(method, fields | {"tenant": str(index)}) for index, (method, fields, _) in enumerate(CALLS)]
    with MockGateway(tmp_path, lambda attempt: attempt.number == 1 and fail(attempt, failure)) as gateway:
        outcomes = make_calls(sdk, gateway, calls)
    names = [f"{method} {fields}" for method, fields, _ in CALLS]
    expected = [if_idempotent if is_idempotent else otherwise for _, _, is_idempotent in CALLS]
    assert dict(zip(names, outcomes, strict=True)) == dict(zip(names, expected, strict=True))
    assert gateway.counts.total() == len(calls) + expected.count("OK")


@each_sdk
def test_a_command_is_said_to_have_done_nothing_only_if_no_attempt_may_have_run(tmp_path, sdk):
    # The failure of the first attempt, and then that of every other.
    expected = {
        "always always": "NEW_REASON",
        "always limited": "RATE_LIMITED",
        "if_idempotent if_idempotent": "NEW_REASON",
        "if_idempotent limited": "OUTCOME_UNKNOWN",
        "broken always": "OUTCOME_UNKNOWN",
        "broken broken": "OUTCOME_UNKNOWN",
    }

    def answer(attempt):
        fail(attempt, attempt.request.tenant.split()[attempt.number > 1])

    with MockGateway(tmp_path, answer) as gateway:
        calls = [("Exec", {"tenant": failures, "requestId": "once"}) for failures in expected]
        assert dict(zip(expected, make_calls(sdk, gateway, calls, retry_for=1), strict=True)) == expected


@each_sdk
def test_an_upload_is_sent_again_whole_and_a_download_is_not_begun_twice(tmp_path, sdk):
    sizes = []

    def half_a_download(attempt):
        yield {"data": b"half"}
        fail(attempt, "broken")

    def answer(attempt):
        if attempt.method == "Download":
            return half_a_download(attempt)
        if attempt.method == "Upload":
            sizes.append(sum(len(request.data) for request in attempt.requests))
        return attempt.method != "OpenSession" and attempt.number == 1 and fail(attempt, "broken")

    program = """
        import { Client } from "thimble";
        const { files } = await new Client().open("t");
        const calls = [files.write("a", "a"), files.write("b", Buffer.alloc(3 << 20)), files.read("c")];
        console.log(JSON.stringify(await Promise.all(calls.map((call) => call.then(() => "OK", (e) => e.reason)))));
    """
    with MockGateway(tmp_path, answer) as gateway, gateway.client() as caller:
        if sdk == "python":
            files = thimble.Sandbox("t", client=caller).files
            calls = [(files.write, "a", "a"), (files.write, "b", bytes(3 << 20)), (files.read, "c")]
            outcomes = [outcome_of(*call) for call in calls]
        else:
            outcomes = node(program, **gateway.variables())
    assert (outcomes, sizes, gateway.counts["Download", ""]) == (["OK", "OK", "UNAVAILABLE"], [3 << 20] * 2, 1)


@each_sdk
def test_an_export_is_begun_again_only_if_nothing_has_come(tmp_path, sdk):
    def answer(attempt):
        if attempt.number == 1:
            fail(attempt, "broken")
        yield {"data": b"first "}
        if attempt.request.id == "cut":
            fail(attempt, "broken")
        yield {"data": b"second"}

    program = """
        import { text } from "node:stream/consumers";
        import { Client } from "thimble";
        const save = (id) => text(new Client({ tenant: id }).exportSnapshot(id)).catch((error) => error.reason);
        console.log(JSON.stringify([await save("whole"), await save("cut")]));
    """

    def save(id):
        outcome = outcome_of(caller.using(tenant=id).export_snapshot, id, tmp_path / id)
        return (tmp_path / id).read_text() if outcome == "OK" else outcome

    with MockGateway(tmp_path, answer) as gateway, gateway.client() as caller:
        outcomes = [save("whole"), save("cut")] if sdk == "python" else node(program, **gateway.variables())
    assert outcomes == ["first second", "UNAVAILABLE"]
    assert gateway.counts == {("ExportSnapshot", "whole"): 2, ("ExportSnapshot", "cut"): 2}


@each_sdk
def test_every_long_call_outlasts_an_idle_timeout(tmp_path, sdk):
    def answer(attempt):
        if attempt.number <= 3 and attempt.request.thread == "slow":
            attempt.hold()
        return {"ExecStream": [{"result": {}}], "AttachProcess": [{"result": {}}]}.get(attempt.method)

    program = """
        import { Client } from "thimble";
        const client = new Client({ retryFor: 1 });
        const box = await client.open("slow");
        const drain = async (events) => { for await (const _ of events); };
        const job = box.process("p");
        const calls = [box.exec("a"), box.callTool("a"), box.start("a"), box.suspend(), job.wait()];
        calls.push(...[box.stream("a"), job.output(), client.watchApprovals({ thread: "slow" })].map(drain));
        console.log(JSON.stringify(await Promise.all(calls.map((call) => call.then(() => "OK", (e) => e.reason)))));
    """
    with MockGateway(tmp_path, answer) as gateway, Relay(gateway.address, idle_timeout=2) as relay:
        if sdk == "python":
            with gateway.client(relay.address, retry_for=1) as caller, ThreadPoolExecutor(8) as pool:
                box = thimble.Sandbox("slow", client=caller).open()
                job = box.process("p")
                calls = [(box.exec, "a"), (box.call_tool, "a"), (box.start, "a"), (box.suspend,), (job.wait,)]
                calls += [(list, events) for events in (box.stream("a"), job.output(), caller.watch_approvals("slow"))]
                outcomes = list(pool.map(lambda call: outcome_of(*call), calls))
        else:
            outcomes = node(program, **gateway.variables(relay.address))
    assert outcomes == ["OK"] * 8


@each_sdk
def test_a_quiet_watch_outlasts_restarts_but_slow_refusals_do_not_keep_a_call_going(tmp_path, sdk):
    def answer(attempt):
        if attempt.number <= 3:
            attempt.hold(1.5)
            attempt.refuse("CLUSTER_UNAVAILABLE", retry="if_idempotent")

    with MockGateway(tmp_path, answer) as gateway:
        outcomes = make_calls(sdk, gateway, [("WatchApprovals", {}), ("ListApprovals", {})], retry_for=1)
    assert outcomes == ["OK", "CLUSTER_UNAVAILABLE"]


def test_a_silent_command_runs_once_behind_a_load_balancer_with_an_idle_timeout(tenant, box):
    async def run_silently(relay):
        async with client(tenant, kind=thimble.AsyncClient, address=relay.address, retry_for=1) as relayed:
            sandbox = thimble.AsyncSandbox(box.thread, client=relayed)
            return await sandbox.exec("echo ran >> log; until [ -e go ]; do sleep 0.1; done; cat log")

    with Relay(idle_timeout=2) as relay, ThreadPoolExecutor() as pool:
        running = pool.submit(asyncio.run, run_silently(relay))
        eventually(lambda: relay.connections > 3 or running.done())
        box.sh("touch go")
        assert running.result().stdout == "ran\n"


@pytest.mark.parametrize("size", [1, 3 << 20], ids=["write", "upload"])
def test_an_append_waits_for_a_gateway_that_went_away_while_the_client_was_idle(tmp_path, size):
    with (
        MockGateway(tmp_path, lambda attempt: {"size": 7} if attempt.method != "OpenSession" else {}) as gateway,
        Relay(gateway.address) as relay,
        gateway.client(relay.address) as caller,
        gateway.client(relay.address, retry_for=0) as hasty,
        ThreadPoolExecutor() as pool,
    ):
        files = thimble.Sandbox("t", client=caller).open().files
        relay.is_down = True
        relay.cut()
        assert outcome_of(thimble.Sandbox("t", client=hasty).files.delete, "a") == "UNAVAILABLE"
        before = relay.connections
        appending = pool.submit(files.write, "log", bytes(size), append=True)
        eventually(lambda: relay.connections > before + 2 or appending.done())
        relay.is_down = False
        assert appending.result().size == 7


@each_sdk
@pytest.mark.parametrize("fault", ["another CA", "another name"])
def test_a_certificate_that_is_not_trusted_is_not_waited_for(tmp_path, sdk, fault):
    program = """
        import { Client } from "thimble";
        console.log(JSON.stringify(await new Client({ retryFor: 3600 }).sessions().catch((error) => error.reason)));
    """
    (tmp_path / "other").mkdir()
    with MockGateway(tmp_path, lambda _: None) as gateway:
        ca = install.certificate(tmp_path / "other", "DNS:other.test")[0] if fault == "another CA" else install.CA
        address = gateway.address.replace("127.0.0.1", "localhost") if fault == "another name" else gateway.address
        if sdk == "python":
            outcome = outcome_of(thimble.Client(address, ca_file=ca, token="mock", retry_for=3600).sessions)
        else:
            outcome = node(program, **gateway.variables(address) | {"THIMBLE_CA_FILE": str(ca)})
    assert (outcome, gateway.counts.total()) == ("UNAVAILABLE", 0)
