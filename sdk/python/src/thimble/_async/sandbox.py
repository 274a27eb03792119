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
from .process import AsyncProcess, follow
from .target import AsyncTarget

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
        fields: dict[str, Any] = {**settings, "egress": _egress(settings.get("egress"))}
        # As text, a number is a quantity, and the gateway can name the field of a duration that lacks its unit.
        fields |= {name: str(fields[name]) for name in ("ttl", "idle_timeout") if fields.get(name) is not None}
        if resources := settings.get("resources"):
            fields["resources"] = {name: size if name == "processes" else str(size) for name, size in resources.items()}
        self._opening = sessions_pb2.OpenSessionRequest(**fields)
        self._target = AsyncTarget(self.client, thread, incarnation, approval_wait)
        self.files = AsyncFiles(self._target)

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
        return self._target.incarnation

    @property
    def notices(self) -> list[str]:
        """What came with its latest file call or command result, such as that files are not being saved."""
        return self._target.notices

    async def open(self) -> Self:
        """Gets or creates the session, and returns when commands can run. `created` then says which."""
        reply = await self._target.call("OpenSession", self._opening, sessions_pb2.OpenSessionResponse)
        self.created = reply.created
        self._target.learn(self.incarnation or reply.session.incarnation)
        return self

    async def close(self) -> None:
        """Destroys the sandbox and its files, if there is one."""
        with suppress(SessionNotFound):
            await self._ask("CloseSession", sessions_pb2.CloseSessionResponse)
        self._target.learn("")

    async def session(self) -> sessions_pb2.Session:
        return await self._ask("GetSession", sessions_pb2.Session)

    async def keep_alive(self) -> sessions_pb2.Session:
        """Holds off suspension, but not the TTL."""
        return await self._ask("KeepAlive", sessions_pb2.Session)

    async def update(
        self, *, ttl: str = "", restrict: Sequence[str] = (), egress: Sequence[Mapping[str, Any]] | None = None
    ) -> sessions_pb2.Session:
        request = sessions_pb2.UpdateSessionRequest(ttl=ttl, restrict=restrict, egress=_egress(egress))
        return await self._target.call("UpdateSession", request, sessions_pb2.Session)

    async def suspend(self) -> sessions_pb2.Session:
        """Saves the files and releases the pod. Any later call resumes the session."""
        request = sessions_pb2.UpdateSessionRequest(suspend=True)
        return await self._target.call("UpdateSession", request, sessions_pb2.Session)

    async def exec(self, command: Command, **options: Unpack[ExecOptions]) -> Result:
        """Runs bash text, or an argv, to its end. A command that fails is a result; a refusal is an exception."""
        return await self._run("Exec", _exec_request(command, options))

    async def cancel(self, request_id: str) -> None:
        """Ends the command that was given this request id, if it can be reached at once."""
        request = exec_pb2.ControlProcessRequest(
            tenant=self.client.tenant, thread=self.thread, request_id=request_id, control=exec_pb2.Control(cancel=True)
        )
        with suppress(ThimbleError):
            await self.client.call("ControlProcess", request, exec_pb2.ControlProcessResponse, retries=False)

    def stream(self, command: Command, **options: Unpack[ExecOptions]) -> AsyncGenerator[Output | Result, None]:
        """Gives all of a command's output as it comes, and last its result. Closing the stream ends the command."""
        return follow(self._target, "ExecStream", _exec_request(command, options))

    async def check(self, command: Command, **options: Unpack[ExecOptions]) -> Decision:
        """Gives the verdict that `exec` would act on now, approvals and grants included, and runs nothing."""
        said = await self._target.call("Check", _exec_request(command, options), exec_pb2.CheckResponse)
        verdict = _VERDICTS.get(said.verdict, "deny")
        return Decision(verdict, said.policy, said.rule, said.reason, said.alternative, said.approval)

    async def start(
        self, command: Command, *, open_stdin: bool = False, **options: Unpack[ExecOptions]
    ) -> AsyncProcess:
        """Starts a command in the background."""
        request = _exec_request(command, options)
        request.open_stdin = open_stdin
        return self.process((await self._target.call("StartProcess", request, exec_pb2.Process)).id)

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(self._target, id)

    async def processes(self) -> list[exec_pb2.Process]:
        return list((await self._ask("ListProcesses", exec_pb2.ListProcessesResponse)).processes)

    async def tools(self) -> list[exec_pb2.Tool]:
        return list((await self._ask("ListTools", exec_pb2.ListToolsResponse)).tools)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CallOptions]
    ) -> Result:
        fields = _call_fields(options)
        request = exec_pb2.CallToolRequest(name=name, arguments_json=json.dumps(dict(arguments or {})), **fields)
        return await self._run("CallTool", request)

    async def snapshot(self, description: str = "") -> storage_pb2.Snapshot:
        """Copies the workspace and home. The copy outlives the session."""
        request = storage_pb2.TakeSnapshotRequest(description=description)
        return await self._target.call("TakeSnapshot", request, storage_pb2.Snapshot)

    async def restore(self, snapshot_id: str) -> None:
        """Stops all processes, and replaces the workspace and home with a snapshot's."""
        request = storage_pb2.RestoreSnapshotRequest(id=snapshot_id)
        await self._target.call("RestoreSnapshot", request, storage_pb2.RestoreSnapshotResponse)

    async def issue_token(self, agent: str, **scope: Unpack[TokenOptions]) -> sessions_pb2.IssueTokenResponse:
        """A short-lived credential for a sub-agent. It works for this session alone, and can only narrow."""
        operations = [f"OPERATION_{name.upper()}" for name in scope.get("operations", ())]
        fields: dict[str, Any] = {**scope, "operations": operations}
        request = sessions_pb2.IssueTokenRequest(agent=agent, **fields)
        return await self._target.call("IssueToken", request, sessions_pb2.IssueTokenResponse)

    async def scoped(self, agent: str, **scope: Unpack[TokenOptions]) -> "AsyncSandbox":
        """This sandbox as a sub-agent sees it, through a token from `issue_token`."""
        client = self.client.using(token=(await self.issue_token(agent, **scope)).token)
        wait = self._target.approval_wait
        return AsyncSandbox(self.thread, client=client, incarnation=self.incarnation, approval_wait=wait)

    async def revoke_tokens(self, agent: str = "") -> None:
        """Ends the tokens issued so far to one sub-agent, or to all."""
        await self.client.revoke_tokens(self.thread, agent)

    async def set_credential(self, slot: str, value: str) -> None:
        """Fills a credential slot of the template's egress rules. The value never enters the sandbox."""
        request = sessions_pb2.SetCredentialRequest(slot=slot, value=value)
        await self._target.call("SetCredential", request, sessions_pb2.SetCredentialResponse)

    async def blocked_hosts(self) -> list[sessions_pb2.BlockedHost]:
        return list((await self._ask("ListBlockedHosts", sessions_pb2.ListBlockedHostsResponse)).hosts)

    async def _run(self, method: str, request: exec_pb2.ExecRequest | exec_pb2.CallToolRequest) -> Result:
        try:
            return Result.of(await self._target.call(method, request, exec_pb2.ExecResponse))
        except (CancelledError, KeyboardInterrupt):
            # The request id would keep the command alive for a retry that is not coming.
            await self.cancel(request.request_id)
            raise

    async def _disconnect(self) -> None:
        if self._owns_client:
            await self.client.disconnect()

    async def _ask(self, method: str, reply: type[Reply]) -> Reply:
        return await self._target.call(method, sessions_pb2.SessionRef(), reply)


def _egress(rules: Sequence[Mapping[str, Any]] | None) -> sessions_pb2.Egress | None:
    return None if rules is None else sessions_pb2.Egress(rules=[sessions_pb2.EgressRule(**rule) for rule in rules])


def _call_fields(options: CallOptions) -> dict[str, Any]:
    """Every command gets a request id, which is what makes it safe to retry."""
    fields: dict[str, Any] = {**options, "request_id": options.get("request_id") or os.urandom(16).hex()}
    fields["options"] = {"intent": fields.pop("intent", ""), "approval_wait_seconds": fields.pop("approval_wait", 0)}
    return fields


def _exec_request(command: Command, options: ExecOptions) -> exec_pb2.ExecRequest:
    fields = _call_fields(options)
    fields["command" if isinstance(command, str) else "argv"] = command
    fields["timeout_seconds"] = fields.pop("timeout", 0)
    if stdin := fields.pop("stdin", None):
        fields["stdin"] = encoded(stdin)
    if size := fields.pop("terminal", None):
        fields["terminal"] = exec_pb2.TerminalSize(rows=size[0], columns=size[1])
    return exec_pb2.ExecRequest(**fields)
