"""Commands that outlive a call, and streams of output."""

from codecs import getincrementaldecoder
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Literal

from thimble._types import Output, Result, encoded
from thimble.errors import ThimbleError
from thimble.v1 import exec_pb2

from .thread_client import AsyncThreadClient

_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")


class AsyncProcess:
    """A command in the background. Keep its `id` to find it again in a later turn."""

    def __init__(self, thread_client: AsyncThreadClient, id: str):
        self._thread_client = thread_client
        self.id = id

    async def wait(self, *, max_output_bytes: int = 0) -> Result:
        request = exec_pb2.WaitProcessRequest(process_id=self.id, max_output_bytes=max_output_bytes)
        response = await self._thread_client.call("WaitProcess", request, exec_pb2.ExecResponse)
        return Result.of(response)

    def output(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncGenerator[Output | Result, None]:
        """Its output from these byte offsets, and last its result. Leaving early does not end the process."""
        request = exec_pb2.AttachProcessRequest(
            process_id=self.id, stdout_offset=stdout_offset, stderr_offset=stderr_offset
        )
        return stream_output(self._thread_client, "AttachProcess", request)

    async def send(self, data: str | bytes) -> None:
        """Writes to its stdin, if it was started with `open_stdin`."""
        await self._control(exec_pb2.Control(stdin=encoded(data)))

    async def close_stdin(self) -> None:
        await self._control(exec_pb2.Control(close_stdin=True))

    async def resize(self, rows: int, columns: int) -> None:
        await self._control(exec_pb2.Control(resize=exec_pb2.TerminalSize(rows=rows, columns=columns)))

    async def signal(self, number: int) -> None:
        """Sends a Linux signal to its process group."""
        await self._control(exec_pb2.Control(signal=number))

    async def cancel(self) -> None:
        """Ends it and all that it started."""
        await self._control(exec_pb2.Control(cancel=True))

    async def _control(self, control: exec_pb2.Control) -> None:
        request = exec_pb2.ControlProcessRequest(process_id=self.id, control=control)
        await self._thread_client.call("ControlProcess", request, exec_pb2.ControlProcessResponse)


async def stream_output(
    thread_client: AsyncThreadClient, method: str, request: exec_pb2.ExecRequest | exec_pb2.AttachProcessRequest
) -> AsyncGenerator[Output | Result, None]:
    """Yields a command's output and then its result. A retry restarts the stream, so bytes already seen are skipped."""
    seen = dict.fromkeys(_STREAMS, 0)
    decoders = {stream: getincrementaldecoder("utf-8")("replace") for stream in _STREAMS}
    running = None
    replies = thread_client.stream(method, request, exec_pb2.ProcessEvent, restarts=True)
    try:
        async with aclosing(replies) as events:
            async for event in events:
                kind = event.WhichOneof("event")
                if kind == "started":
                    running = AsyncProcess(thread_client, event.started.id)
                elif kind == "stdout" or kind == "stderr":
                    piece: exec_pb2.Output = getattr(event, kind)
                    already_seen = max(seen[kind] - piece.offset, 0)
                    data = piece.data[already_seen:]
                    if data:
                        seen[kind] = piece.offset + len(piece.data)
                        yield Output(kind, decoders[kind].decode(data), data)
                elif kind == "result":
                    running = None
                    # Output that ends inside a character leaves bytes in the decoder.
                    for stream in _STREAMS:
                        if rest := decoders[stream].decode(b"", final=True):
                            yield Output(stream, rest, b"")
                    yield Result.of(event.result)
                    return
    except GeneratorExit:
        # The reader left early. Without a cancel, the gateway keeps the command running in case of a retry.
        if running and isinstance(request, exec_pb2.ExecRequest):
            with suppress(ThimbleError):
                await running.cancel()
        raise
