# Generated from _async/client.py by `make generate`. Do not edit.
# ruff: noqa: SIM117, UP028, RUF100
"""The calls that concern a tenant and not one sandbox."""

import copy
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import Message

from thimble import _archives, _settings
from thimble._retry import Attempts
from thimble._settings import LocalPath, Token
from thimble.v1 import approvals_pb2, audit_pb2, sessions_pb2, storage_pb2

from .connection import Connection, OnNotices, Reply


class Client:
    """A connection to the gateway, and a credential. Many sandboxes can share one.

    What is not given comes from THIMBLE_ADDR, THIMBLE_CA_FILE, THIMBLE_TOKEN, THIMBLE_TOKEN_FILE and THIMBLE_TENANT,
    and then from /var/run/secrets/thimble. `server_name` is for an address that the certificate does not name.
    A call that is safe to repeat is retried for `retry_for` seconds of each outage.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: Token | None = None,
        token_file: LocalPath | None = None,
        ca_file: LocalPath | None = None,
        tenant: str | None = None,
        server_name: str | None = None,
        retry_for: float = 30,
    ):
        self.address = _settings.address(address)
        self.tenant = os.environ.get("THIMBLE_TENANT", "") if tenant is None else tenant
        self._token = _settings.token(token, token_file)
        self._connection = Connection(self.address, _settings.ca_file(ca_file), server_name, retry_for)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """Closes the connection and ends the calls under way. Sessions stay open."""
        self._connection.close()

    def using(
        self, *, token: Token | None = None, token_file: LocalPath | None = None, tenant: str | None = None
    ) -> Self:
        """A client on the same connection, with another credential or tenant."""
        other = copy.copy(self)
        if token is not None or token_file is not None:
            other._token = _settings.token(token, token_file)
        if tenant is not None:
            other.tenant = tenant
        return other

    def sessions(self) -> list[sessions_pb2.Session]:
        request = sessions_pb2.ListSessionsRequest(tenant=self.tenant, page_size=1000)
        pages = self._pages("ListSessions", request, sessions_pb2.ListSessionsResponse)
        return [session for page in pages for session in page.sessions]

    def snapshots(self, thread: str = "") -> list[storage_pb2.Snapshot]:
        """The snapshots of one thread or of all, oldest first."""
        request = storage_pb2.ListSnapshotsRequest(tenant=self.tenant, thread=thread)
        pages = self._pages("ListSnapshots", request, storage_pb2.ListSnapshotsResponse)
        return [snapshot for page in pages for snapshot in page.snapshots]

    def delete_snapshot(self, id: str) -> None:
        request = storage_pb2.DeleteSnapshotRequest(tenant=self.tenant, id=id)
        self.call("DeleteSnapshot", request, storage_pb2.DeleteSnapshotResponse)

    def export_snapshot(self, id: str, local: LocalPath) -> None:
        """Saves a plain tar with the directories `workspace` and `home`. `local` appears only once it is whole."""
        request = storage_pb2.ExportSnapshotRequest(tenant=self.tenant, id=id)
        with _archives.replacing(Path(local)) as archive:
            with closing(self.stream("ExportSnapshot", request, storage_pb2.ExportSnapshotResponse)) as replies:
                for reply in replies:
                    archive.write(reply.data)

    def approval(self, id: str, *, reveal: bool = False) -> approvals_pb2.Approval:
        """Secrets read `[redacted]`, unless an approver asks to `reveal` them, which is recorded."""
        request = approvals_pb2.GetApprovalRequest(tenant=self.tenant, id=id, reveal=reveal)
        return self.call("GetApproval", request, approvals_pb2.Approval)

    def approvals(self, thread: str = "", *, all: bool = False) -> list[approvals_pb2.Approval]:
        """The pending approvals. With `all`, also those that are no longer pending."""
        request = approvals_pb2.ListApprovalsRequest(tenant=self.tenant, thread=thread, all=all)
        pages = self._pages("ListApprovals", request, approvals_pb2.ListApprovalsResponse)
        return [approval for page in pages for approval in page.approvals]

    def watch_approvals(self, thread: str = "") -> Generator[approvals_pb2.Approval, None, None]:
        """Yields the pending approvals, and then every change. After a broken connection it starts over."""
        request = approvals_pb2.ListApprovalsRequest(tenant=self.tenant, thread=thread)
        return self.stream("WatchApprovals", request, approvals_pb2.Approval, restarts=True)

    def approve(
        self,
        id: str,
        *,
        edited_command: str = "",
        for_session: bool = False,
        rules: Sequence[str] = (),
        message: str = "",
        on_behalf_of: str = "",
    ) -> approvals_pb2.Approval:
        """`for_session` also grants the rules that asked, or only `rules` of them, for the rest of the session."""
        request = approvals_pb2.DecideApprovalRequest(
            tenant=self.tenant,
            id=id,
            approve=True,
            edited_command=edited_command,
            for_session=for_session,
            rules=rules,
            message=message,
            on_behalf_of=on_behalf_of,
        )
        return self.call("DecideApproval", request, approvals_pb2.Approval)

    def reject(self, id: str, message: str = "", *, on_behalf_of: str = "") -> approvals_pb2.Approval:
        request = approvals_pb2.DecideApprovalRequest(
            tenant=self.tenant, id=id, message=message, on_behalf_of=on_behalf_of
        )
        return self.call("DecideApproval", request, approvals_pb2.Approval)

    def grants(self, thread: str = "") -> list[approvals_pb2.Approval]:
        """The approvals whose `granted_rules` are in force, oldest first."""
        request = approvals_pb2.ListGrantsRequest(tenant=self.tenant, thread=thread)
        pages = self._pages("ListGrants", request, approvals_pb2.ListApprovalsResponse)
        return [approval for page in pages for approval in page.approvals]

    def revoke(self, id: str, *, rules: Sequence[str] = (), on_behalf_of: str = "") -> approvals_pb2.Approval:
        """Revokes the given `rules` of an approval. With no `rules`, revokes all that it allows."""
        request = approvals_pb2.RevokeApprovalRequest(tenant=self.tenant, id=id, rules=rules, on_behalf_of=on_behalf_of)
        return self.call("RevokeApproval", request, approvals_pb2.Approval)

    def revoke_tokens(self, thread: str, agent: str = "") -> None:
        """Ends the tokens issued so far to one sub-agent, or to all. An approver may do this too."""
        request = sessions_pb2.RevokeTokensRequest(tenant=self.tenant, thread=thread, agent=agent)
        self.call("RevokeTokens", request, sessions_pb2.RevokeTokensResponse)

    def reset_breaker(self, thread: str, agent: str = "") -> None:
        request = approvals_pb2.ResetBreakerRequest(tenant=self.tenant, thread=thread, agent=agent)
        self.call("ResetBreaker", request, approvals_pb2.ResetBreakerResponse)

    def report(self, thread: str) -> audit_pb2.Report:
        """A report of a thread's work, from the audit trail."""
        request = sessions_pb2.SessionRef(tenant=self.tenant, thread=thread)
        return self.call("GetReport", request, audit_pb2.Report)

    def call(
        self,
        method: str,
        request: Message | Iterable[Message],
        reply: type[Reply],
        *,
        repeatable: bool = False,
        retries: bool = True,
        on_notices: OnNotices | None = None,
    ) -> Reply:
        """Any method of the API that has one reply, by its name alone.

        `repeatable` declares a call safe to retry, though the SDK does not know it to be idempotent.
        """
        retry_for = self._connection.retry_for if retries else 0
        attempts = Attempts(method, request, retry_for, is_repeatable=repeatable)
        return self._connection.call(self._token, method, request, reply, attempts, on_notices)

    def stream(
        self,
        method: str,
        request: Message,
        reply: type[Reply],
        *,
        restarts: bool = False,
        on_notices: OnNotices | None = None,
    ) -> Generator[Reply, None, None]:
        """Any method of the API that takes one request and streams replies.

        With `restarts`, a stream that breaks after a reply begins again, and the caller skips what it has seen.
        """
        attempts = Attempts(method, request, self._connection.retry_for, restarts=restarts)
        return self._connection.stream(self._token, method, request, reply, attempts, on_notices)

    def _pages(self, method: str, request: Any, reply: type[Reply]) -> list[Reply]:
        pages: list[Reply] = []
        while True:
            page: Any = self.call(method, request, reply)
            pages.append(page)
            if not page.next_page_token:
                return pages
            request.page_token = page.next_page_token
