"""What the async client does differently from the sync one."""

from asyncio import sleep
from asyncio import to_thread as blocking

from grpc.aio import Channel, secure_channel

__all__ = ["Channel", "blocking", "secure_channel", "sleep"]
