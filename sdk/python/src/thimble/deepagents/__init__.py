"""A Deep Agents backend. It needs the extra: `thimble-sandbox[deepagents]`."""

from thimble.deepagents._backend import ThimbleBackend

__all__ = ["ThimbleBackend"]
