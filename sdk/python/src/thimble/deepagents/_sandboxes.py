"""The sandboxes of the threads that one backend serves."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from thimble import (
    Client,
    ConfigurationError,
    IncarnationChanged,
    InvalidArgument,
    Sandbox,
    SessionExpired,
    SessionNotFound,
    SessionOptions,
    TokenOptions,
    Unauthenticated,
)

T = TypeVar("T")
# A thread's or tenant's name, a function that takes it from the run's config, or None for the default.
NameSource = str | Callable[[RunnableConfig], str] | None
_MAX_CACHED_SANDBOXES = 10_000
_REOPENED_MESSAGE = "The thread now has a new sandbox, and its files were lost."


class LruCache(Generic[T]):
    """A thread-safe map that evicts the least recently used item."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, item: T) -> T:
        with self._lock:
            self._items[key] = item
            if len(self._items) > _MAX_CACHED_SANDBOXES:
                self._items.popitem(last=False)
        return item


def current_config() -> RunnableConfig:
    """Empty outside a graph."""
    try:
        return get_config()
    except RuntimeError:
        return {}


@dataclass
class SandboxCache:
    """Finds the sandbox of the calling run, and opens it at its first use."""

    client: Client
    thread: NameSource
    tenant: NameSource
    settings: SessionOptions
    sub_agent: tuple[str, TokenOptions] | None = None
    _opened: LruCache[Sandbox] = field(default_factory=LruCache, init=False)

    def current(self) -> tuple[str, str]:
        """The tenant and the thread of the run that is calling."""
        config = current_config()
        tenant = self.tenant(config) if callable(self.tenant) else self.tenant
        thread = self.thread(config) if callable(self.thread) else self.thread
        if self.thread is None:
            thread = config.get("configurable", {}).get("thread_id")
        if thread is None:
            raise ConfigurationError("There is no thread: give the run a thread_id, or the backend a thread.")
        if tenant is None:
            tenant = self.client.tenant
        return tenant, str(thread)

    def sandbox(self) -> Sandbox:
        key = self.current()
        return self._opened.get(key) or self._open(key, "")

    def run(self, action: Callable[[Sandbox], T]) -> T:
        """Runs `action` in the sandbox. If the session or a sub-agent's token has ended, reopens it and tries again."""
        sandbox = self.sandbox()
        try:
            return action(sandbox)
        except (SessionNotFound, SessionExpired, Unauthenticated) as ended:
            try:
                # Expecting the old incarnation makes the gateway report lost files.
                reopened = self._open(self.current(), sandbox.incarnation)
                return action(reopened)
            except IncarnationChanged:
                if not isinstance(ended, SessionExpired):
                    raise
                # IncarnationChanged says that nothing was done, but the TTL may have stopped a command midway.
                raise SessionExpired(f"{ended.message} {_REOPENED_MESSAGE}", ended.reason, ended.code) from None
        except ValueError as error:
            # A model can send what protobuf cannot carry, such as half of a surrogate pair.
            raise InvalidArgument(str(error), "INVALID_ARGUMENT") from None

    def _open(self, key: tuple[str, str], incarnation: str | None) -> Sandbox:
        tenant, thread = key
        client = self.client.using(tenant=tenant)
        sandbox = Sandbox(thread, client=client, incarnation=incarnation, **self.settings).open()
        if self.sub_agent:
            agent, scope = self.sub_agent
            sandbox = sandbox.scoped(agent, **scope)
        return self._opened.put(key, sandbox)
