"""Commands that outlive a call, and streams of output."""

from codecs import getincrementaldecoder
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Literal

from thimble._types import Output, Result, encoded
from thimble.errors import ThimbleError
from thimble.v1 import exec_pb2

from .target import AsyncTarget

_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")


class AsyncProcess:
    """A command in the background. Keep its `id` to find it again in a later turn."""

    def __init__(self, target: AsyncTarget, id: str):
        self._target = target
        self.id = id

    async def wait(self, *, max_output_bytes: int = 0) -> Result:
        request = exec_pb2.WaitProcessRequest(process_id=self.id, max_output_bytes=max_output_bytes)
        return Result.of(await self._target.call("WaitProcess", request, exec_pb2.ExecResponse))

    def output(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncGenerator[Output | Result, None]:
        """Its output from these byte offsets, and last its result. Leaving early does not end the process."""
        request = exec_pb2.AttachProcessRequest(
            process_id=self.id, stdout_offset=stdout_offset, stderr_offset=stderr_offset
        )
        return follow(self._target, "AttachProcess", request)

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
        await self._target.call("ControlProcess", request, exec_pb2.ControlProcessResponse)


async def follow(
    target: AsyncTarget, method: str, request: exec_pb2.ExecRequest | exec_pb2.AttachProcessRequest
) -> AsyncGenerator[Output | Result, None]:
    """Gives each byte once, though a broken stream begins again."""
    seen = dict.fromkeys(_STREAMS, 0)
    decoders = {stream: getincrementaldecoder("utf-8")("replace") for stream in _STREAMS}
    running = None
    try:
        async with aclosing(target.stream(method, request, exec_pb2.ProcessEvent, restarts=True)) as events:
            async for event in events:
                kind = event.WhichOneof("event")
                if kind == "started":
                    running = AsyncProcess(target, event.started.id)
                elif kind == "stdout" or kind == "stderr":
                    piece: exec_pb2.Output = getattr(event, kind)
                    if data := piece.data[max(seen[kind] - piece.offset, 0) :]:
                        seen[kind] = piece.offset + len(piece.data)
                        yield Output(kind, decoders[kind].decode(data), data)
                elif kind == "result":
                    running = None
                    for stream in _STREAMS:
                        if rest := decoders[stream].decode(b"", True):
                            yield Output(stream, rest, b"")
                    yield Result.of(event.result)
                    return
    except GeneratorExit:
        # The request id would keep the command alive for a retry that is not coming.
        if running and isinstance(request, exec_pb2.ExecRequest):
            with suppress(ThimbleError):
                await running.cancel()
        raise
