# Generated from _async/client.py by `make generate`. Do not edit.
# ruff: noqa: SIM117, UP028, RUF100
"""The calls that concern a tenant and not one sandbox."""

import copy
import os
from collections.abc import Generator, Iterator
from typing import Any, Self

from google.protobuf.message import Message

from thimble import _settings
from thimble._settings import LocalPath, Token
from thimble.v1 import approvals_pb2, audit_pb2, sessions_pb2, storage_pb2

from .connection import Connection, Reply


class Client:
    """A connection to the gateway, and a credential. Many sandboxes can share one.

    What is not given comes from THIMBLE_ADDR, THIMBLE_CA_FILE, THIMBLE_TOKEN, THIMBLE_TOKEN_FILE and THIMBLE_TENANT,
    and then from /var/run/secrets/thimble. `server_name` is for an address that the certificate does not name.
    A call that is safe to repeat is retried for `retry_for` seconds.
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
        """Ends the calls under way, and no session."""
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
        """Oldest first."""
        request = storage_pb2.ListSnapshotsRequest(tenant=self.tenant, thread=thread)
        pages = self._pages("ListSnapshots", request, storage_pb2.ListSnapshotsResponse)
        return [snapshot for page in pages for snapshot in page.snapshots]

    def delete_snapshot(self, id: str) -> None:
        request = storage_pb2.DeleteSnapshotRequest(tenant=self.tenant, id=id)
        self.call("DeleteSnapshot", request, storage_pb2.DeleteSnapshotResponse)

    def approval(self, id: str) -> approvals_pb2.Approval:
        request = approvals_pb2.GetApprovalRequest(tenant=self.tenant, id=id)
        return self.call("GetApproval", request, approvals_pb2.Approval, repeatable=True)

    def approvals(self, thread: str = "", *, all: bool = False) -> list[approvals_pb2.Approval]:
        """The pending ones, or `all`."""
        request = approvals_pb2.ListApprovalsRequest(tenant=self.tenant, thread=thread, all=all)
        pages = self._pages("ListApprovals", request, approvals_pb2.ListApprovalsResponse)
        return [approval for page in pages for approval in page.approvals]

    def watch_approvals(self, thread: str = "") -> Generator[approvals_pb2.Approval, None, None]:
        """The pending ones, and then every change. After a broken connection the pending ones come again."""
        request = approvals_pb2.ListApprovalsRequest(tenant=self.tenant, thread=thread)
        return self.stream("WatchApprovals", request, approvals_pb2.Approval, restarts=True)

    def approve(
        self, id: str, *, edited_command: str = "", for_session: bool = False, message: str = "", on_behalf_of: str = ""
    ) -> approvals_pb2.Approval:
        request = approvals_pb2.DecideApprovalRequest(
            tenant=self.tenant,
            id=id,
            approve=True,
            edited_command=edited_command,
            for_session=for_session,
            message=message,
            on_behalf_of=on_behalf_of,
        )
        return self.call("DecideApproval", request, approvals_pb2.Approval)

    def reject(self, id: str, message: str = "", *, on_behalf_of: str = "") -> approvals_pb2.Approval:
        request = approvals_pb2.DecideApprovalRequest(
            tenant=self.tenant, id=id, message=message, on_behalf_of=on_behalf_of
        )
        return self.call("DecideApproval", request, approvals_pb2.Approval)

    def reset_breaker(self, thread: str, agent: str = "") -> None:
        request = approvals_pb2.ResetBreakerRequest(tenant=self.tenant, thread=thread, agent=agent)
        self.call("ResetBreaker", request, approvals_pb2.ResetBreakerResponse)

    def report(self, thread: str) -> audit_pb2.Report:
        """The evidence of a thread's work, from the audit trail."""
        request = sessions_pb2.SessionRef(tenant=self.tenant, thread=thread)
        return self.call("GetReport", request, audit_pb2.Report, repeatable=True)

    def call(
        self,
        method: str,
        request: Message | Iterator[Message],
        reply: type[Reply],
        *,
        repeatable: bool = False,
        retries: bool = True,
    ) -> Reply:
        """Any method of the API that has one reply, by its name alone."""
        # gRPC may have taken some of a stream's requests already.
        retries = retries and isinstance(request, Message)
        return self._connection.call(self._token, method, request, reply, repeatable, retries)

    def stream(
        self, method: str, request: Message, reply: type[Reply], *, restarts: bool = False
    ) -> Generator[Reply, None, None]:
        """Any method of the API that takes one request and streams replies."""
        return self._connection.stream(self._token, method, request, reply, restarts)

    def _pages(self, method: str, request: Any, reply: type[Reply]) -> list[Reply]:
        pages: list[Any] = []
        while not pages or request.page_token:
            pages.append(self.call(method, request, reply, repeatable=True))
            request.page_token = pages[-1].next_page_token
        return pages
