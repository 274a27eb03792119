"""Aims calls at one thread's sandbox."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import IO, Any

from thimble._archives import Upload, pieces
from thimble.errors import IncarnationChanged

from .client import AsyncClient
from .connection import Reply


class AsyncTarget:
    """Fills in each request's tenant, thread and options."""

    def __init__(self, client: AsyncClient, thread: str, incarnation: str | None, approval_wait: int):
        self.client, self.thread, self.approval_wait = client, thread, approval_wait
        # Empty until it is learned. None is never learned, and checks nothing.
        self.incarnation = incarnation

    async def call(self, method: str, request: Any, reply: type[Reply], *, repeatable: bool = False) -> Reply:
        with self._aimed(request):
            return await self.client.call(method, request, reply, repeatable=repeatable)

    async def upload(self, method: str, first: Upload, source: IO[bytes], reply: type[Reply]) -> Reply:
        with self._aimed(first):
            return await self.client.call(method, pieces(first, source), reply)

    async def stream(
        self, method: str, request: Any, reply: type[Reply], *, restarts: bool = False
    ) -> AsyncGenerator[Reply, None]:
        with self._aimed(request):
            async with aclosing(self.client.stream(method, request, reply, restarts=restarts)) as messages:
                async for message in messages:
                    yield message

    def learn(self, incarnation: str) -> None:
        if self.incarnation is not None:
            self.incarnation = incarnation

    @contextmanager
    def _aimed(self, request: Any) -> Iterator[None]:
        request.tenant, request.thread = self.client.tenant, self.thread
        if (options := getattr(request, "options", None)) is not None:
            options.incarnation = self.incarnation or ""
            options.approval_wait_seconds = options.approval_wait_seconds or self.approval_wait
        try:
            yield
        except IncarnationChanged as error:
            # The caller has now been told, so its next call goes ahead.
            self.learn(error.metadata.get("incarnation", ""))
            raise
