"""The gateway's MCP server, through the official client."""

import os
import re
import ssl
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from harness import eventually
from harness.faults import lose_pod
from harness.sdk import POLICY

pytestmark = pytest.mark.asyncio
BUILT_IN = ["run_command", "read_file", "write_file", "edit_file", "list_files", "search_files"]


def http(headers):
    trust = ssl.create_default_context(cafile=os.environ["THIMBLE_CA_FILE"])
    return httpx2.AsyncClient(verify=trust, headers=headers, timeout=120, trust_env=False)


def url(**query):
    return f"https://{os.environ['THIMBLE_ADDR']}/mcp?{urlencode(query)}"


@asynccontextmanager
async def connect(token, mode="auto", headers=None, **query):
    async with (
        http({"Authorization": f"Bearer {token}", **(headers or {})}) as transport,
        Client(streamable_http_client(url(**query), http_client=transport), mode=mode) as client,
    ):
        yield client


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def use(client, name, **arguments):
    """The text of a result, or the reason of a tool error."""
    result = await client.call_tool(name, arguments)
    (content,) = result.content
    return ("error", content.text.split(":")[0]) if result.is_error else content.text


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_the_client_lists_and_calls_every_tool(new_tenant, mode, version):
    tenant = new_tenant(POLICY)
    box = tenant.open("thread é/1&2")
    async with connect(tenant.keys["agent"], mode, thread=box.thread) as client:
        assert client.protocol_version == version
        tools = (await client.list_tools()).tools
        assert [tool.name for tool in tools] == [*BUILT_IN, "add"]
        assert (tools[-1].description, tools[-1].input_schema["required"]) == ("Adds two whole numbers.", ["a", "b"])
        assert [
            await use(client, "write_file", path="src/a.txt", content="one\ntwo\nthree\n"),
            await use(client, "edit_file", path="src/a.txt", old_text="two", new_text="2"),
            await use(client, "read_file", path="src/a.txt"),
            await use(client, "read_file", path="src/a.txt", offset=1, limit=1),
            await use(client, "list_files"),
            await use(client, "list_files", glob="*.txt"),
            await use(client, "search_files", pattern="^T", regex=True, ignore_case=True),
            await use(client, "search_files", pattern="four"),
            await use(client, "run_command", command="ls; echo oops >&2; exit 3", cwd="src"),
            await use(client, "run_command", command="sleep 60", timeout_seconds=0.1),
            await use(client, "add", a=2, b=3),
        ] == [
            "Wrote 14 bytes.",
            "Replaced 1 occurrence(s).",
            "one\n2\nthree\n",
            "2\n\n[there is more: read on with offset 2]",
            "/workspace/src/",
            "/workspace/src/a.txt",
            "/workspace/src/a.txt:3:three",
            "[nothing found]",
            "a.txt\n\n[stderr]\noops\n\n[exit code 3]",
            "\n[the command timed out]\n[exit code 143]",
            "5\n\n[exit code 0]",
        ]
        assert [
            await use(client, "read_file", path="missing"),
            await use(client, "run_command"),
            await use(client, "add", a="two", b=3),
            await use(client, "subtract"),
        ] == [("error", why) for why in ("FILE_NOT_FOUND", "INVALID_ARGUMENT", "INVALID_ARGUMENT", "TOOL_NOT_FOUND")]
        assert len(await use(client, "run_command", command="seq 200000")) < 50_000


async def test_denials_and_approvals_are_tool_errors_that_say_what_to_do_and_are_audited(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open()
    box.sh("touch old")
    async with connect(tenant.keys["agent"], headers={"Thimble-Thread": box.thread}) as client:
        denied = await client.call_tool("run_command", {"command": "git push"})
        assert denied.is_error
        assert re.fullmatch(r"POLICY_DENIED: .*left to a person.*Commit locally.*", denied.content[0].text)
        assert await use(client, "write_file", path="/etc/motd", content="") == ("error", "POLICY_DENIED")

        asked = await client.call_tool("run_command", {"command": "rm old", "intent": "Tidy up"})
        (approval,) = eventually(lambda: tenant.approver.ListApprovals().approvals)
        assert (asked.is_error, approval.intent, box.sh("ls")) == (True, "Tidy up", "old\n")
        assert re.fullmatch(rf"APPROVAL_REQUIRED: .*{approval.id}.*Repeat the same call.*", asked.content[0].text)
        tenant.approver.DecideApproval(id=approval.id, approve=True)
        assert (await use(client, "run_command", command="rm old"), box.sh("ls")) == ("\n[exit code 0]", "")
    denials = tenant.auditor.ListRecords(thread=box.thread, verdict="deny").records
    assert [record.kind for record in denials] == ["command", "file"]


async def test_a_client_cannot_reach_another_thread(new_tenant):
    tenant, stranger = new_tenant(POLICY), new_tenant()
    mine, other = tenant.open("mine"), tenant.open("other")
    mine.sh("echo mine > note")
    other.sh("echo other > note")
    token = mine.IssueToken(agent="model").token

    async with connect(token) as client:
        assert await use(client, "read_file", path="note") == "mine\n"
    async with connect(tenant.keys["agent"], thread="mine") as client:
        assert await use(client, "read_file", path="note", thread="other") == ("error", "INVALID_ARGUMENT")
        assert await use(client, "read_file", path="note") == "mine\n"
    attempts = [
        (token, {"thread": "other"}),
        (token, {"headers": {"Thimble-Thread": "other"}}),
        (stranger.keys["agent"], {"thread": "other"}),
        (stranger.keys["agent"], {"thread": "other", "tenant": tenant.id}),
        (tenant.keys["approver"], {"thread": "other"}),
        (tenant.keys["agent"], {}),
    ]
    outcomes = []
    for credential, aim in attempts:
        async with connect(credential, **aim) as client:
            outcomes.append(await use(client, "run_command", command="rm note"))
            with pytest.raises(MCPError, match=outcomes[-1][1]):
                await client.list_tools()
    reasons = ["SESSION_NOT_FOUND"] * 3 + ["TENANT_NOT_FOUND", "ROLE_REQUIRED", "INVALID_ARGUMENT"]
    assert outcomes == [("error", reason) for reason in reasons]
    assert other.sh("cat note") == "other\n"

    async with connect(mine.IssueToken(agent="reader", operations=["OPERATION_READ_FILES"]).token) as client:
        assert await names(client) == ["read_file", "list_files", "search_files"]
        assert await use(client, "run_command", command="true") == ("error", "OUT_OF_SCOPE")
    async with connect(mine.IssueToken(agent="adder", tools=["add"]).token) as client:
        assert await names(client) == ["add"]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer thimble_unknown"}], ids=["none", "unknown"])
async def test_a_call_without_a_good_token_is_unauthorized(headers):
    async with http(headers) as transport:
        response = await transport.post(url(thread="t"), json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_what_is_not_mcp_or_grpc_or_comes_from_a_foreign_page_gets_an_http_error(tenant, box):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"Authorization": f"Bearer {tenant.keys['agent']}", "Accept": "application/json, text/event-stream"}

    async def status(path, **more):
        async with http(headers | more) as transport:
            return (await transport.post(url(thread=box.thread).replace("/mcp", path), json=listing)).status_code

    paths = ["/mcp", "/mcp/", "/sse", "/.well-known/oauth-protected-resource", "/thimble.v1.ExecService/Exec"]
    assert [await status(path) for path in paths] == [200, 200, 404, 404, 404]
    origins = ["https://app.example.com", "https://evil.example.com", "null"]
    assert [await status("/mcp", Origin=origin) for origin in origins] == [200, 403, 403]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_long_command_reports_progress(tenant, box, mode):
    seen = []

    async def note(progress, _total, _message):
        seen.append(progress)
        box.sh("touch seen")

    async with connect(tenant.keys["agent"], mode, thread=box.thread) as client:
        arguments = {"command": "until [ -e seen ]; do sleep 0.1; done; echo done", "timeout_seconds": 30}
        result = await client.call_tool("run_command", arguments, progress_callback=note)
    assert (result.content[0].text, seen[0] > 0) == ("done\n\n[exit code 0]", True)


async def test_a_file_tool_tells_of_a_loss_and_knows_the_home_directory(tenant, box):
    async with connect(tenant.keys["agent"], thread=box.thread) as client:
        await use(client, "write_file", path="~/notes.md", content="a")
        await use(client, "write_file", path="/tmp/notes.md", content="a")
        assert box.sh("ls /workspace ~").split() == ["/home/sandbox:", "notes.md", "/workspace:"]
        lose_pod(tenant, box)
        (content,) = (await client.call_tool("read_file", {"path": "/tmp/notes.md"})).content
    assert re.fullmatch(r"FILE_NOT_FOUND: .*\n\[The sandbox's pod was lost .*", content.text)
