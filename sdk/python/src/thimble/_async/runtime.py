"""What the async client does differently from the sync one."""

from asyncio import sleep
from asyncio import to_thread as blocking
from typing import Any

from grpc import ChannelConnectivity
from grpc.aio import Channel, secure_channel

__all__ = ["Channel", "blocking", "call_with_headers", "is_connected", "secure_channel", "sleep"]


def is_connected(channel: Channel) -> bool:
    return channel.get_state() is ChannelConnectivity.READY


async def call_with_headers(stub: Any, request: Any, metadata: Any) -> tuple[Any, Any]:
    call = stub(request, metadata=metadata)
    reply = await call
    return reply, await call.initial_metadata()
