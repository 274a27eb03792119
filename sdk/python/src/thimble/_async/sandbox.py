"""A thread's sandbox."""

import json
import os
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self, Unpack

from thimble._types import (
    CallOptions,
    Command,
    Decision,
    ExecOptions,
    Output,
    Result,
    SessionOptions,
    TokenOptions,
    encoded,
)
from thimble.errors import SessionNotFound, ThimbleError
from thimble.v1 import exec_pb2, sessions_pb2, storage_pb2

from .client import AsyncClient
from .connection import Reply
from .files import AsyncFiles
from .process import AsyncProcess, stream_output
from .thread_client import AsyncThreadClient

_VERDICTS: dict[int, Literal["allow", "ask", "deny"]] = {exec_pb2.VERDICT_ALLOW: "allow", exec_pb2.VERDICT_ASK: "ask"}


class AsyncSandbox:
    """Entering it opens the thread's session. Leaving only disconnects, unless it is `ephemeral`.

    Calls name the incarnation that `open` found, or the one given here, so that lost files are reported and not
    overlooked. `incarnation=None` turns that off. A call that needs approval waits `approval_wait` seconds for it.
    """

    def __init__(
        self,
        thread: str,
        *,
        client: AsyncClient | None = None,
        ephemeral: bool = False,
        incarnation: str | None = "",
        approval_wait: int = 0,
        **settings: Unpack[SessionOptions],
    ):
        self.thread = thread
        self.client = client or AsyncClient()
        self.created = False
        self._owns_client = client is None
        self._ephemeral = ephemeral
        self._open_request = _open_request(settings)
        self._thread_client = AsyncThreadClient(self.client, thread, incarnation, approval_wait)
        self.files = AsyncFiles(self._thread_client)

    async def __aenter__(self) -> Self:
        try:
            return await self.open()
        except BaseException:
            await self._disconnect()
            raise

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._ephemeral:
                await self.close()
        finally:
            await self._disconnect()

    @property
    def incarnation(self) -> str | None:
        """Keep it between turns, and pass it in, to hear of files lost meanwhile."""
        return self._thread_client.incarnation

    @property
    def notices(self) -> list[str]:
        """The notices of its latest file call or command result, such as that files are not being saved."""
        return self._thread_client.notices

    async def open(self) -> Self:
        """Gets or creates the session, and returns when commands can run. `created` then says which."""
        reply = await self._thread_client.call("OpenSession", self._open_request, sessions_pb2.OpenSessionResponse)
        self.created = reply.created
        self._thread_client.expect_incarnation(self.incarnation or reply.session.incarnation)
        return self

    async def close(self) -> None:
        """Destroys the sandbox and its files, if there is one."""
        with suppress(SessionNotFound):
            await self._call_on_session("CloseSession", sessions_pb2.CloseSessionResponse)
        self._thread_client.expect_incarnation("")

    async def session(self) -> sessions_pb2.Session:
        return await self._call_on_session("GetSession", sessions_pb2.Session)

    async def keep_alive(self) -> sessions_pb2.Session:
        """Holds off suspension, but not the TTL."""
        return await self._call_on_session("KeepAlive", sessions_pb2.Session)

    async def update(
        self, *, ttl: str = "", restrict: Sequence[str] = (), egress: Sequence[Mapping[str, Any]] | None = None
    ) -> sessions_pb2.Session:
        request = sessions_pb2.UpdateSessionRequest(ttl=ttl, restrict=restrict, egress=_egress(egress))
        return await self._thread_client.call("UpdateSession", request, sessions_pb2.Session)

    async def suspend(self) -> sessions_pb2.Session:
        """Saves the files and releases the pod. Any later call resumes the session."""
        request = sessions_pb2.UpdateSessionRequest(suspend=True)
        return await self._thread_client.call("UpdateSession", request, sessions_pb2.Session)

    async def exec(self, command: Command, **options: Unpack[ExecOptions]) -> Result:
        """Runs bash text, or an argv, to its end. A command that fails is a result; a refusal is an exception."""
        return await self._run_command("Exec", _exec_request(command, options))

    async def cancel(self, request_id: str) -> None:
        """Ends the command that was given this request id, if it can be reached at once."""
        request = exec_pb2.ControlProcessRequest(
            tenant=self.client.tenant, thread=self.thread, request_id=request_id, control=exec_pb2.Control(cancel=True)
        )
        with suppress(ThimbleError):
            await self.client.call("ControlProcess", request, exec_pb2.ControlProcessResponse, retries=False)

    def stream(self, command: Command, **options: Unpack[ExecOptions]) -> AsyncGenerator[Output | Result, None]:
        """Gives all of a command's output as it comes, and last its result. Closing the stream ends the command."""
        return stream_output(self._thread_client, "ExecStream", _exec_request(command, options))

    async def check(self, command: Command, **options: Unpack[ExecOptions]) -> Decision:
        """Gives the verdict that `exec` would act on now, approvals and grants included, and runs nothing."""
        response = await self._thread_client.call("Check", _exec_request(command, options), exec_pb2.CheckResponse)
        verdict = _VERDICTS.get(response.verdict, "deny")
        return Decision(
            verdict, response.policy, response.rule, response.reason, response.alternative, response.approval
        )

    async def start(
        self, command: Command, *, open_stdin: bool = False, **options: Unpack[ExecOptions]
    ) -> AsyncProcess:
        """Starts a command in the background."""
        request = _exec_request(command, options)
        request.open_stdin = open_stdin
        started = await self._thread_client.call("StartProcess", request, exec_pb2.Process)
        return self.process(started.id)

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(self._thread_client, id)

    async def processes(self) -> list[exec_pb2.Process]:
        response = await self._call_on_session("ListProcesses", exec_pb2.ListProcessesResponse)
        return list(response.processes)

    async def tools(self) -> list[exec_pb2.Tool]:
        response = await self._call_on_session("ListTools", exec_pb2.ListToolsResponse)
        return list(response.tools)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result:
        fields = _call_fields(options)
        arguments_json = json.dumps(dict(arguments or {}))
        request = exec_pb2.CallToolRequest(name=name, arguments_json=arguments_json, **fields)
        return await self._run_command("CallTool", request)

    async def snapshot(self, description: str = "") -> storage_pb2.Snapshot:
        """Copies the workspace and home. The copy outlives the session."""
        request = storage_pb2.TakeSnapshotRequest(description=description)
        return await self._thread_client.call("TakeSnapshot", request, storage_pb2.Snapshot)

    async def restore(self, snapshot_id: str) -> None:
        """Stops all processes, and replaces the workspace and home with a snapshot's."""
        request = storage_pb2.RestoreSnapshotRequest(id=snapshot_id)
        await self._thread_client.call("RestoreSnapshot", request, storage_pb2.RestoreSnapshotResponse)

    async def history(self) -> list[storage_pb2.Checkpoint]:
        """The session's checkpoints, oldest first. If the files have changed since the last, it first takes one."""
        request = storage_pb2.ListHistoryRequest()
        checkpoints: list[storage_pb2.Checkpoint] = []
        while True:
            page = await self._thread_client.call("ListHistory", request, storage_pb2.ListHistoryResponse)
            checkpoints += page.checkpoints
            if not page.next_page_token:
                return checkpoints
            request.page_token = page.next_page_token

    async def undo(self, to: str | None = None) -> storage_pb2.UndoResponse:
        """Returns the files to the checkpoint with this id, or to just before their latest change.

        An undo is a change too, so a second one takes the first back.
        """
        request = storage_pb2.UndoRequest(to=to or "")
        return await self._thread_client.call("Undo", request, storage_pb2.UndoResponse)

    async def erase_history(self) -> int:
        """Removes every checkpoint but that of the files as they are now, and returns how many it removed."""
        request = storage_pb2.EraseHistoryRequest()
        response = await self._thread_client.call("EraseHistory", request, storage_pb2.EraseHistoryResponse)
        return response.checkpoints

    async def issue_token(self, agent: str, **scope: Unpack[TokenOptions]) -> sessions_pb2.IssueTokenResponse:
        """A short-lived credential for a sub-agent. It works for this session alone, and can only narrow."""
        operations = [f"OPERATION_{name.upper()}" for name in scope.get("operations", ())]
        fields: dict[str, Any] = {**scope, "operations": operations}
        request = sessions_pb2.IssueTokenRequest(agent=agent, **fields)
        return await self._thread_client.call("IssueToken", request, sessions_pb2.IssueTokenResponse)

    async def scoped(self, agent: str, **scope: Unpack[TokenOptions]) -> "AsyncSandbox":
        """This sandbox as a sub-agent sees it, through a token from `issue_token`."""
        issued = await self.issue_token(agent, **scope)
        client = self.client.using(token=issued.token)
        wait = self._thread_client.approval_wait
        return AsyncSandbox(self.thread, client=client, incarnation=self.incarnation, approval_wait=wait)

    async def revoke_tokens(self, agent: str = "") -> None:
        """Ends the tokens issued so far to one sub-agent, or to all."""
        await self.client.revoke_tokens(self.thread, agent)

    async def set_credential(self, slot: str, value: str) -> None:
        """Fills a credential slot of the template's egress rules. The value never enters the sandbox."""
        request = sessions_pb2.SetCredentialRequest(slot=slot, value=value)
        await self._thread_client.call("SetCredential", request, sessions_pb2.SetCredentialResponse)

    async def blocked_hosts(self) -> list[sessions_pb2.BlockedHost]:
        response = await self._call_on_session("ListBlockedHosts", sessions_pb2.ListBlockedHostsResponse)
        return list(response.hosts)

    async def _run_command(self, method: str, request: exec_pb2.ExecRequest | exec_pb2.CallToolRequest) -> Result:
        try:
            response = await self._thread_client.call(method, request, exec_pb2.ExecResponse)
            return Result.of(response)
        except (CancelledError, KeyboardInterrupt):
            # Without a cancel, the gateway keeps the command running in case of a retry.
            await self.cancel(request.request_id)
            raise

    async def _disconnect(self) -> None:
        if self._owns_client:
            await self.client.disconnect()

    async def _call_on_session(self, method: str, reply: type[Reply]) -> Reply:
        return await self._thread_client.call(method, sessions_pb2.SessionRef(), reply)


def _open_request(settings: SessionOptions) -> sessions_pb2.OpenSessionRequest:
    fields: dict[str, Any] = dict(settings)
    fields["egress"] = _egress(settings.get("egress"))
    # A duration given as a number is sent as text, so that the gateway's error can name the field that lacks a unit.
    for name in ("ttl", "idle_timeout"):
        if fields.get(name) is not None:
            fields[name] = str(fields[name])
    if resources := settings.get("resources"):
        # `processes` is a count. The others are Kubernetes quantities, which are text.
        fields["resources"] = {name: size if name == "processes" else str(size) for name, size in resources.items()}
    return sessions_pb2.OpenSessionRequest(**fields)


def _egress(rules: Sequence[Mapping[str, Any]] | None) -> sessions_pb2.Egress | None:
    if rules is None:
        return None
    return sessions_pb2.Egress(rules=[sessions_pb2.EgressRule(**rule) for rule in rules])


def _call_fields(options: CallOptions) -> dict[str, Any]:
    """Every command gets a request id, which is what makes it safe to retry."""
    fields: dict[str, Any] = dict(options)
    fields["request_id"] = options.get("request_id") or os.urandom(16).hex()
    intent = fields.pop("intent", "")
    approval_wait = fields.pop("approval_wait", 0)
    fields["options"] = {"intent": intent, "approval_wait_seconds": approval_wait}
    return fields


def _exec_request(command: Command, options: ExecOptions) -> exec_pb2.ExecRequest:
    fields = _call_fields(options)
    if isinstance(command, str):
        fields["command"] = command
    else:
        fields["argv"] = command
    fields["timeout_seconds"] = fields.pop("timeout", 0)
    if stdin := fields.pop("stdin", None):
        fields["stdin"] = encoded(stdin)
    if size := fields.pop("terminal", None):
        fields["terminal"] = exec_pb2.TerminalSize(rows=size[0], columns=size[1])
    return exec_pb2.ExecRequest(**fields)
