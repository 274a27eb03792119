"""The gRPC API with nothing between it and a test: `api.Exec(thread="t", command="ls")`."""

import os
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from harness.cluster import eventually
from thimble.v1 import approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2

METHODS = {
    method.name: method
    for module in (approvals_pb2, audit_pb2, exec_pb2, files_pb2, sessions_pb2, storage_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Api:
    """A method takes its request's fields, or an iterable of dicts if it streams requests."""

    def __init__(self, token, address=None, ca=None, options=()):
        self.token = token
        credentials = grpc.ssl_channel_credentials(ca or Path(os.environ["THIMBLE_CA_FILE"]).read_bytes())
        options = [
            *options,
            ("grpc.ssl_target_name_override", "localhost"),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        self.channel = grpc.secure_channel(address or os.environ["THIMBLE_ADDR"], credentials, options)

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)
        method = METHODS[name]
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        shape = "_".join("stream" if side else "unary" for side in (method.client_streaming, method.server_streaming))
        stub = getattr(self.channel, shape)(
            f"/{method.containing_service.full_name}/{name}", request.SerializeToString, response.FromString
        )

        def call(parts=None, /, *, deadline=240, headers=(), future=False, **fields):
            message = request(**fields) if parts is None else (request(**part) for part in parts)
            metadata = [*headers, *([("authorization", f"Bearer {self.token}")] if self.token else [])]
            return (stub.future if future else stub)(message, timeout=deadline, metadata=metadata)

        return call


@dataclass
class Box:
    """An API with its thread filled in: `box.Exec(command="ls")`."""

    api: Api
    thread: str
    session: sessions_pb2.Session

    def __getattr__(self, name):
        return partial(getattr(self.api, name), thread=self.thread)

    def sh(self, command, **fields):
        """The output of a command that must succeed."""
        result = self.Exec(command=command, **fields)
        assert result.exit_code == 0, result
        return result.stdout.decode()

    def sub_agent(self, name="helper", **scope):
        """The same sandbox, through a sub-agent's token."""
        return Box(Api(self.IssueToken(agent=name, **scope).token), self.thread, self.session)

    def held_to(self, policy):
        """A sub-agent that is also held to a policy, once the gateway has seen that."""

        def narrowed():
            with suppress(grpc.RpcError):
                view = self.sub_agent("sub", restrict=[policy])
                return view.Stat(path=".") and view

        return eventually(narrowed)


@dataclass
class Refused:
    code: str = ""
    reason: str = ""
    message: str = ""
    metadata: dict = field(default_factory=dict)

    def __bool__(self):
        return bool(self.code)

    @classmethod
    def of(cls, error):
        info = error_details_pb2.ErrorInfo()
        status = rpc_status.from_call(error)
        for detail in status.details if status else []:
            if detail.Is(info.DESCRIPTOR):
                detail.Unpack(info)
        return cls(error.code().name, info.reason, error.details(), dict(info.metadata))


@contextmanager
def refused(expected):
    """Expects a refusal with this gRPC code or Thimble reason, and fills in what it yields."""
    found = Refused()
    try:
        yield found
    except grpc.RpcError as error:
        vars(found).update(vars(Refused.of(error)))
    assert expected in (found.code, found.reason), f"expected {expected}, got {found or 'success'}"


def refusal(call, *args, **fields):
    """The call's refusal, which is false if it succeeded. A stream is read up to its first message."""
    try:
        reply = call(*args, **fields)
        if hasattr(reply, "__next__"):
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        return Refused.of(error)
    return Refused()


def outcome(call, *args, **fields):
    """OK, or the reason for which the call was refused, or else its gRPC code."""
    found = refusal(call, *args, **fields)
    return found.reason or found.code or "OK"
