"""What the sync client does differently from the async one."""

from operator import call as blocking
from time import sleep
from typing import Any

from grpc import Channel, ChannelConnectivity, secure_channel

__all__ = ["Channel", "blocking", "call_with_headers", "is_connected", "secure_channel", "sleep"]


def is_connected(channel: Any) -> bool:
    # The public way, `subscribe`, polls in a thread and lags. Should this one go, each call makes a handshake first.
    try:
        return bool(channel._channel.check_connectivity_state(False) == ChannelConnectivity.READY.value[0])
    except (AttributeError, ValueError):
        return False


def call_with_headers(stub: Any, request: Any, metadata: Any) -> tuple[Any, Any]:
    reply, call = stub.with_call(request, metadata=metadata)
    return reply, call.initial_metadata()
