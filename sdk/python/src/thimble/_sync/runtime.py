"""What the sync client does differently from the async one."""

from operator import call as blocking
from time import sleep
from typing import Any

from grpc import Channel, ChannelConnectivity, secure_channel

__all__ = ["Channel", "blocking", "call_with_headers", "is_connected", "secure_channel", "sleep"]


def is_connected(channel: Any) -> bool:
    # This uses a private API, because the public `subscribe` polls in a thread and lags. If gRPC removes it, the
    # answer is always False, which only costs a health check before each call.
    try:
        state = channel._channel.check_connectivity_state(False)
        return bool(state == ChannelConnectivity.READY.value[0])
    except (AttributeError, ValueError):
        return False


def call_with_headers(stub: Any, request: Any, metadata: Any) -> tuple[Any, Any]:
    reply, call = stub.with_call(request, metadata=metadata)
    return reply, call.initial_metadata()
