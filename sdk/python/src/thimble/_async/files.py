"""A sandbox's files."""

import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any, cast

from thimble import _archives
from thimble._settings import LocalPath
from thimble._types import encoded
from thimble.errors import FailedPrecondition
from thimble.v1 import files_pb2 as pb

from . import runtime
from .connection import Reply
from .thread_client import AsyncThreadClient


class AsyncFiles:
    """A relative path is under /workspace, and `~` is /home/sandbox. The policy's file rules apply to every call."""

    def __init__(self, thread_client: AsyncThreadClient):
        self._thread_client = thread_client

    async def stat(self, path: str, *, follow: bool = True, hash: bool = False) -> pb.StatResponse:
        request = pb.StatRequest(path=path, no_follow=not follow, hash=hash)
        return await self._thread_client.call("Stat", request, pb.StatResponse)

    async def read(self, path: str) -> bytes:
        """The whole file, of any size."""
        content = io.BytesIO()
        await self._receive("Download", pb.DownloadRequest(path=path), pb.DownloadResponse, content)
        return content.getvalue()

    async def read_text(self, path: str) -> str:
        content = await self.read(path)
        return content.decode()

    async def read_bytes(self, path: str, offset: int = 0, limit: int = 0) -> pb.ReadResponse:
        """Part of a file: at most `limit` bytes, or 3 MiB."""
        request = pb.ReadRequest(path=path, offset=offset, max_bytes=limit)
        return await self._thread_client.call("Read", request, pb.ReadResponse)

    async def read_lines(self, path: str, offset: int = 0, limit: int = 2000) -> pb.ReadResponse:
        request = pb.ReadRequest(path=path, line_offset=offset, line_limit=limit)
        return await self._thread_client.call("Read", request, pb.ReadResponse)

    async def write(
        self,
        path: str,
        content: str | bytes,
        *,
        append: bool = False,
        mode: int | None = None,
        expected_sha256: str = "",
        create_only: bool = False,
    ) -> pb.WriteResponse:
        """Atomic, and makes missing directories."""
        data = encoded(content)
        fields: dict[str, Any] = dict(
            append=append, mode=mode, expected_sha256=expected_sha256, create_only=create_only
        )
        if len(data) > _archives.CHUNK_BYTES:
            first = pb.UploadRequest(path=path, **fields)
            sent = await self._thread_client.upload("Upload", first, io.BytesIO(data), pb.UploadResponse)
            return pb.WriteResponse(size=sent.size, sha256=sent.sha256, created=sent.created)
        request = pb.WriteRequest(path=path, content=data, **fields)
        return await self._thread_client.call("Write", request, pb.WriteResponse)

    async def edit(
        self, path: str, old: str | bytes, new: str | bytes, *, replace_all: bool = False, expected_sha256: str = ""
    ) -> pb.EditResponse:
        """Replaces literal text, which must occur once unless `replace_all` is set."""
        request = pb.EditRequest(
            path=path,
            old_text=encoded(old),
            new_text=encoded(new),
            replace_all=replace_all,
            expected_sha256=expected_sha256,
        )
        return await self._thread_client.call("Edit", request, pb.EditResponse)

    async def apply_patch(self, patch: str | bytes, directory: str = "") -> pb.ApplyPatchResponse:
        """Applies all of a unified or git diff, or none of it."""
        request = pb.ApplyPatchRequest(patch=encoded(patch), directory=directory)
        return await self._thread_client.call("ApplyPatch", request, pb.ApplyPatchResponse)

    async def glob(
        self,
        pattern: str,
        path: str = "",
        *,
        any_depth: bool = False,
        include_directories: bool = False,
        include_hidden: bool = False,
        skip_ignored: bool = False,
        max_matches: int = 0,
    ) -> pb.GlobResponse:
        request = pb.GlobRequest(
            pattern=pattern,
            path=path,
            any_depth=any_depth,
            include_directories=include_directories,
            include_hidden=include_hidden,
            skip_ignored=skip_ignored,
            max_matches=max_matches,
        )
        return await self._thread_client.call("Glob", request, pb.GlobResponse)

    async def grep(
        self,
        pattern: str,
        path: str = "",
        *,
        regex: bool = False,
        ignore_case: bool = False,
        glob: str = "",
        context_lines: int = 0,
        skip_ignored: bool = False,
        max_matches: int = 0,
    ) -> pb.GrepResponse:
        request = pb.GrepRequest(
            pattern=pattern,
            path=path,
            regex=regex,
            ignore_case=ignore_case,
            glob=glob,
            context_lines=context_lines,
            skip_ignored=skip_ignored,
            max_matches=max_matches,
        )
        return await self._thread_client.call("Grep", request, pb.GrepResponse)

    async def mkdir(self, path: str, *, mode: int | None = None) -> None:
        request = pb.MakeDirectoryRequest(path=path, mode=mode)
        await self._thread_client.call("MakeDirectory", request, pb.MakeDirectoryResponse)

    async def chmod(self, path: str, mode: int) -> None:
        await self._thread_client.call("Chmod", pb.ChmodRequest(path=path, mode=mode), pb.ChmodResponse)

    async def move(self, source: str, destination: str, *, overwrite: bool = False) -> None:
        request = pb.MoveRequest(source=source, destination=destination, overwrite=overwrite)
        await self._thread_client.call("Move", request, pb.MoveResponse)

    async def delete(self, path: str, *, recursive: bool = False) -> None:
        await self._thread_client.call("Delete", pb.DeleteRequest(path=path, recursive=recursive), pb.DeleteResponse)

    async def upload(self, local: LocalPath, path: str) -> pb.UploadResponse:
        """Copies a local file in, with its mode."""
        with open(local, "rb") as source:
            mode = os.stat(source.fileno()).st_mode & 0o777
            first = pb.UploadRequest(path=path, mode=mode)
            return await self._thread_client.upload("Upload", first, source, pb.UploadResponse)

    async def download(self, path: str, local: LocalPath) -> None:
        """Copies a file out. `local` is touched only once all of it has come."""
        with tempfile.TemporaryFile() as whole:
            await self._receive("Download", pb.DownloadRequest(path=path), pb.DownloadResponse, whole)
            whole.seek(0)
            with open(local, "wb") as destination:
                await runtime.blocking(lambda: shutil.copyfileobj(whole, destination))

    async def upload_directory(self, local: LocalPath, path: str = "", *, include_secrets: bool = False) -> pb.Transfer:
        """Copies a directory's contents in. The sandbox drops .env files and private keys unless `include_secrets`."""
        with tempfile.TemporaryFile() as archive:
            await runtime.blocking(_archives.pack, Path(local), archive)
            first = pb.UploadDirectoryRequest(path=path, include_secrets=include_secrets)
            response = await self._thread_client.upload("UploadDirectory", first, archive, pb.UploadDirectoryResponse)
            return response.transfer

    async def download_directory(self, path: str, local: LocalPath, *, skip_ignored: bool = False) -> pb.Transfer:
        """Copies a directory's contents out. Links that could lead outside `local` count as `skipped`."""
        request = pb.DownloadDirectoryRequest(path=path, skip_ignored=skip_ignored)
        with tempfile.TemporaryFile() as archive:
            last = await self._receive("DownloadDirectory", request, pb.DownloadDirectoryResponse, archive)
            left_out = await runtime.blocking(_archives.unpack, archive, Path(local))
        last.transfer.skipped.extend(left_out)
        last.transfer.skipped_count += len(left_out)
        return last.transfer

    async def mark(self, name: str = "", *, forget: bool = False) -> None:
        """Remembers the workspace as it is now, for `diff`."""
        await self._thread_client.call("Mark", pb.MarkRequest(name=name, forget=forget), pb.MarkResponse)

    async def diff(self, mark: str = "", *, allow_partial: bool = False) -> bytes:
        """The patch from a mark to now, fit for `git apply`. Unreadable paths are an error unless `allow_partial`."""
        patch = io.BytesIO()
        last = await self._receive("Diff", pb.DiffRequest(mark=mark), pb.DiffResponse, patch)
        if last.unreadable and not allow_partial:
            message = f"The patch would leave out what cannot be read: {', '.join(last.unreadable)}"
            raise FailedPrecondition(message, "PATCH_INCOMPLETE", "FAILED_PRECONDITION")
        return patch.getvalue()

    async def list(self, path: str = "") -> list[pb.FileInfo]:
        """All the entries of one directory, sorted by name."""
        request = pb.ListRequest(path=path)
        entries: list[pb.FileInfo] = []
        while True:
            page = await self._thread_client.call("List", request, pb.ListResponse)
            entries += page.entries
            if not (page.truncated and page.entries):
                return entries
            request.start_after = entries[-1].path

    async def _receive(self, method: str, request: Any, reply: type[Reply], sink: IO[bytes]) -> Reply:
        """Writes the data of each reply to `sink`. Returns the last reply, which describes the whole transfer."""
        last: Any = reply()
        async for last in self._thread_client.stream(method, request, reply):
            sink.write(last.data)
        return cast(Reply, last)
