"""Makes the calls of one thread's sandbox."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import IO, Any

from thimble._archives import Upload, upload_messages
from thimble.errors import IncarnationChanged
from thimble.v1 import exec_pb2, files_pb2

from .client import AsyncClient
from .connection import OnNotices, Reply


class AsyncThreadClient:
    """Fills in each request's tenant, thread and options, and keeps the latest incarnation and notices."""

    def __init__(self, client: AsyncClient, thread: str, incarnation: str | None, approval_wait: int):
        self.client = client
        self.thread = thread
        self.approval_wait = approval_wait
        # An id that changes when the sandbox loses files. Empty until it is known; None turns the check off.
        self.incarnation = incarnation
        self.notices: list[str] = []

    async def call(self, method: str, request: Any, reply: type[Reply]) -> Reply:
        with self._addressed(request):
            answer = await self.client.call(method, request, reply, on_notices=self._notice_listener(request))
        if isinstance(answer, exec_pb2.ExecResponse):
            self._keep_notices(answer.notices)
        return answer

    async def upload(self, method: str, first: Upload, source: IO[bytes], reply: type[Reply]) -> Reply:
        with self._addressed(first):
            messages = upload_messages(first, source)
            return await self.client.call(method, messages, reply, on_notices=self._keep_notices)

    async def stream(
        self, method: str, request: Any, reply: type[Reply], *, restarts: bool = False
    ) -> AsyncGenerator[Reply, None]:
        with self._addressed(request):
            listener = self._notice_listener(request)
            replies = self.client.stream(method, request, reply, restarts=restarts, on_notices=listener)
            async with aclosing(replies) as messages:
                async for message in messages:
                    if isinstance(message, exec_pb2.ProcessEvent) and message.HasField("result"):
                        self._keep_notices(message.result.notices)
                    yield message

    def expect_incarnation(self, incarnation: str) -> None:
        if self.incarnation is not None:
            self.incarnation = incarnation

    def _notice_listener(self, request: Any) -> OnNotices | None:
        """Only file calls have their notices in headers."""
        is_file_call = request.DESCRIPTOR.file.name == files_pb2.DESCRIPTOR.name
        return self._keep_notices if is_file_call else None

    def _keep_notices(self, notices: Iterable[str]) -> None:
        self.notices = list(notices)

    @contextmanager
    def _addressed(self, request: Any) -> Iterator[None]:
        """Addresses the request to this thread. If the call reports a new incarnation, adopts it."""
        request.tenant = self.client.tenant
        request.thread = self.thread
        options = getattr(request, "options", None)
        if options is not None:
            options.incarnation = self.incarnation or ""
            options.approval_wait_seconds = options.approval_wait_seconds or self.approval_wait
        try:
            yield
        except IncarnationChanged as error:
            # The caller has now been told, so its next call goes ahead.
            self.expect_incarnation(error.metadata.get("incarnation", ""))
            raise
