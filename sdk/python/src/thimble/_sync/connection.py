# Generated from _async/connection.py by `make generate`. Do not edit.
# ruff: noqa: SIM117, UP028, RUF100
"""A channel to the gateway, with typed errors and retries."""

import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from thimble import _settings
from thimble._retry import Backoff, is_untrusted
from thimble.errors import from_rpc
from thimble.v1 import approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2

from . import runtime

Reply = TypeVar("Reply", bound=Message)

_METHODS = {
    method.name: method
    for module in (approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
# A request id makes these safe to retry, but a caller who repeats one has a new id.
_COMMANDS = {"Exec", "ExecStream", "StartProcess", "CallTool"}
_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # Calls have no deadline, as a command may be silent for hours. Pings find a gateway that has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


class Connection:
    """Connects at the first call, and again at the first one after `close`."""

    def __init__(self, address: str, ca_file: _settings.LocalPath | None, server_name: str | None, retry_for: float):
        self._address, self._ca_file, self._retry_for = address, ca_file, retry_for
        self._options = [*_OPTIONS, *([("grpc.ssl_target_name_override", server_name)] if server_name else [])]
        self._ca = self._read_ca()
        self._channel: runtime.Channel | None = None
        self._stubs: dict[str, Any] = {}
        self._lock = threading.Lock()

    def call(
        self,
        token: _settings.Token,
        method: str,
        request: Message | Iterator[Message],
        reply: type[Reply],
        is_repeatable: bool,
        retries: bool,
    ) -> Reply:
        backoff = None
        while True:
            ca, stub = self._ca, self._stubs.get(method) or self._stub(method, reply)
            try:
                answer: Reply = stub(request, metadata=_settings.authorization(token))
                return answer
            except grpc.RpcError as error:
                patience, has_effect = self._retry_for if retries else 0, not is_repeatable or method in _COMMANDS
                backoff = backoff or Backoff(patience, is_repeatable=is_repeatable, has_effect=has_effect)
                self._recover(error, backoff, ca)

    def stream(
        self, token: _settings.Token, method: str, request: Message, reply: type[Reply], restarts: bool
    ) -> Generator[Reply, None, None]:
        """With `restarts`, a stream that breaks begins again, and the caller skips what it has seen."""
        backoff, has_begun = None, False
        while True:
            ca = self._ca
            call = self._stub(method, reply)(request, metadata=_settings.authorization(token))
            try:
                for message in call:
                    backoff, has_begun = None, True
                    yield message
                return
            except grpc.RpcError as error:
                patience, has_effect = self._retry_for if restarts or not has_begun else 0, method in _COMMANDS
                backoff = backoff or Backoff(patience, is_repeatable=True, has_effect=has_effect, has_arrived=has_begun)
                self._recover(error, backoff, ca)
            finally:
                call.cancel()

    def close(self) -> None:
        if channel := self._detach():
            channel.close()

    def _recover(self, failure: grpc.RpcError, backoff: Backoff, tried_ca: bytes | None) -> None:
        """Returns when it is time for another attempt, or raises."""
        error = from_rpc(failure)
        if is_untrusted(error):
            if (ca := self._read_ca()) == tried_ca:
                raise backoff.explain(error) from None
            self._trust(ca)
        if (pause := backoff.pause_after(error)) is None:
            raise backoff.explain(error) from None
        runtime.sleep(pause)

    def _trust(self, ca: bytes | None) -> None:
        with self._lock:
            if ca != self._ca:
                # Calls read the CA and then a stub without the lock, so the old stubs must go first.
                self._channel, self._stubs = None, {}
                self._ca = ca

    def _stub(self, name: str, reply: type[Message]) -> Any:
        with self._lock:
            if self._channel is None:
                credentials = grpc.ssl_channel_credentials(self._ca)
                self._channel = runtime.secure_channel(self._address, credentials, self._options)
            if name not in self._stubs:
                method = _METHODS[name]
                sides = ("stream" if side else "unary" for side in (method.client_streaming, method.server_streaming))
                path = f"/{method.containing_service.full_name}/{name}"
                self._stubs[name] = getattr(self._channel, "_".join(sides))(path, _serialize, reply.FromString)
            return self._stubs[name]

    def _detach(self) -> runtime.Channel | None:
        with self._lock:
            channel, self._channel, self._stubs = self._channel, None, {}
            return channel

    def _read_ca(self) -> bytes | None:
        return _settings.read(self._ca_file).encode() if self._ca_file else None


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
