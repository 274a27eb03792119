# Generated from _async/connection.py by `make generate`. Do not edit.
# ruff: noqa: SIM117, UP028, RUF100
"""A channel to the gateway, with typed errors and retries."""

import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from thimble import _settings, _tls
from thimble._retry import Attempts
from thimble.errors import ConfigurationError, ThimbleError, from_rpc
from thimble.v1 import approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2

from . import runtime

Reply = TypeVar("Reply", bound=Message)
OnNotices = Callable[[list[str]], None]

_METHODS = {
    method.name: method
    for module in (approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_NOTICE_HEADER = "thimble-notice-bin"
_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", 16 << 20),
    # Calls have no deadline, as a command may be silent for hours. Pings find a gateway that has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


class _Channel:
    """A gRPC channel, with its stubs and the CA that it trusts."""

    def __init__(self, address: str, ca: bytes | None, options: list[tuple[str, Any]]):
        self.ca = ca
        self.grpc_channel = runtime.secure_channel(address, grpc.ssl_channel_credentials(ca), options)
        self._stubs: dict[str, Any] = {}

    def connect(self) -> None:
        """Connects with a health check, unless already connected.

        A failure here proves that the real call was never sent. gRPC's own errors say that only in their text.
        """
        if runtime.is_connected(self.grpc_channel):
            return
        check: Any = self.grpc_channel.unary_unary(_HEALTH_CHECK)
        try:
            check(b"")
        except grpc.RpcError as failure:
            # Any answer will do, even that of a proxy with no route for the check.
            if from_rpc(failure).code in ("UNAVAILABLE", "CANCELLED") and not runtime.is_connected(self.grpc_channel):
                raise

    def stub(self, name: str, reply: type[Message]) -> Any:
        if name not in self._stubs:
            method = _METHODS[name]
            request_kind = "stream" if method.client_streaming else "unary"
            reply_kind = "stream" if method.server_streaming else "unary"
            make_stub = getattr(self.grpc_channel, f"{request_kind}_{reply_kind}")
            path = f"/{method.containing_service.full_name}/{name}"
            self._stubs[name] = make_stub(path, _serialize, reply.FromString)
        return self._stubs[name]


class Connection:
    """Connects at the first call, and again at the first one after `close`."""

    def __init__(self, address: str, ca_file: _settings.LocalPath | None, server_name: str | None, retry_for: float):
        self.retry_for = retry_for
        self._address = address
        self._ca_file = ca_file
        self._server_name = server_name
        self._options = list(_CHANNEL_OPTIONS)
        if server_name:
            self._options.append(("grpc.ssl_target_name_override", server_name))
        self._ca = self._read_ca()
        self._channel: _Channel | None = None
        self._lock = threading.Lock()

    def call(
        self,
        token: _settings.Token,
        method: str,
        request: Message | Iterable[Message],
        reply: type[Reply],
        attempts: Attempts,
        on_notices: OnNotices | None,
    ) -> Reply:
        answer: Reply
        while True:
            metadata = _settings.authorization(token)
            channel = self._connect(attempts)
            stub = channel.stub(method, reply)
            body = request if isinstance(request, Message) else iter(request)
            try:
                if on_notices is None:
                    answer = stub(body, metadata=metadata)
                else:
                    answer, headers = runtime.call_with_headers(stub, body, metadata)
                    on_notices(_parse_notices(headers))
                return answer
            except grpc.RpcError as failure:
                error = from_rpc(failure)
            _pause_or_raise(error, attempts)

    def stream(
        self,
        token: _settings.Token,
        method: str,
        request: Message,
        reply: type[Reply],
        attempts: Attempts,
        on_notices: OnNotices | None,
    ) -> Generator[Reply, None, None]:
        while True:
            metadata = _settings.authorization(token)
            channel = self._connect(attempts)
            stub = channel.stub(method, reply)
            call = stub(request, metadata=metadata)
            try:
                for message in call:
                    attempts.replied()
                    yield message
                if on_notices is not None:
                    headers = call.initial_metadata()
                    on_notices(_parse_notices(headers))
                return
            except grpc.RpcError as failure:
                error = from_rpc(failure)
            finally:
                call.cancel()
            _pause_or_raise(error, attempts)

    def close(self) -> None:
        with self._lock:
            channel = self._channel
            self._channel = None
        if channel:
            channel.grpc_channel.close()

    def _connect(self, attempts: Attempts) -> _Channel:
        """Returns when the next attempt can be sent."""
        while True:
            channel = self._current_channel()
            try:
                channel.connect()
                attempts.sending()
                return channel
            except grpc.RpcError as failure:
                error = from_rpc(failure)
            self._reload_ca()
            # Retrying cannot fix an untrusted certificate, unless the CA has just been replaced.
            is_same_ca = channel.ca == self._ca
            if is_same_ca and runtime.blocking(
                _tls.is_certificate_untrusted, self._address, self._server_name, channel.ca
            ):
                raise attempts.final_error(error)
            _pause_or_raise(error, attempts)

    def _current_channel(self) -> _Channel:
        with self._lock:
            if self._channel is None or self._channel.ca != self._ca:
                self._channel = _Channel(self._address, self._ca, self._options)
            return self._channel

    def _reload_ca(self) -> None:
        # A file that is being replaced may be missing for a moment.
        with suppress(ConfigurationError):
            self._ca = self._read_ca()

    def _read_ca(self) -> bytes | None:
        return _settings.read(self._ca_file).encode() if self._ca_file else None


def _pause_or_raise(error: ThimbleError, attempts: Attempts) -> None:
    pause = attempts.pause_after(error)
    if pause is None:
        raise attempts.final_error(error)
    runtime.sleep(pause)


def _parse_notices(headers: Any) -> list[str]:
    return [value.decode(errors="replace") for name, value in headers or () if name == _NOTICE_HEADER]


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
