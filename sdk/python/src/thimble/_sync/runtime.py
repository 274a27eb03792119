"""What the sync client does differently from the async one."""

from operator import call as blocking
from time import sleep

from grpc import Channel, secure_channel

__all__ = ["Channel", "blocking", "secure_channel", "sleep"]
