"""A Deep Agents backend. It needs the extra: `thimble[deepagents]`."""

from thimble.deepagents._backend import ThimbleBackend

__all__ = ["ThimbleBackend"]
