"""The local side of copying files and directories."""

import os
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import IO, Generic, TypeVar

from thimble.v1.files_pb2 import UploadDirectoryRequest, UploadRequest

CHUNK_BYTES = 1 << 20
Upload = TypeVar("Upload", UploadRequest, UploadDirectoryRequest)


def upload_messages(first: Upload, source: IO[bytes]) -> Iterable[Upload]:
    """The messages of an upload. They can be sent again, unless the source is a pipe or the like."""
    if source.seekable():
        return _Resendable(first, source)
    return _messages(first, lambda _offset: source.read(CHUNK_BYTES))


class _Resendable(Generic[Upload]):
    """The messages of an upload, read from the start of the source each time they are iterated."""

    def __init__(self, first: Upload, source: IO[bytes]):
        self._first: Upload = first
        self._source = source
        # gRPC's thread for a failed attempt may still be reading when the next begins.
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Upload]:
        return _messages(self._first, self._read_at)

    def _read_at(self, offset: int) -> bytes:
        with self._lock:
            self._source.seek(offset)
            return self._source.read(CHUNK_BYTES)


def _messages(first: Upload, read_at: Callable[[int], bytes]) -> Iterator[Upload]:
    yield first
    offset = 0
    while data := read_at(offset):
        yield type(first)(data=data)
        offset += len(data)
    yield type(first)(done=True)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a private file that takes the place of `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        # A rename would destroy a pipe or a device, such as /dev/null.
        with open(path, "wb") as stream:
            yield stream
        return
    target = path.resolve()
    # A rename is atomic only within one file system.
    descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=".thimble-", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, target)
    finally:
        Path(partial).unlink(missing_ok=True)


def pack(directory: Path, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in sorted(os.listdir(directory)):
            tar.add(directory / name, name)
    archive.seek(0)


def unpack(archive: IO[bytes], directory: Path) -> list[str]:
    """Extracts an untrusted archive. Skips entries that could land or point outside, and returns their names."""
    left_out = []

    def confine(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        with suppress(tarfile.FilterError):
            if _is_allowed_kind(member) and _has_direct_path(member, destination):
                return tarfile.data_filter(member, destination)
        left_out.append(member.name)
        return None

    archive.seek(0)
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        tar.extractall(directory.resolve(), filter=confine)
    return left_out


def _is_allowed_kind(member: tarfile.TarInfo) -> bool:
    if member.issym():
        return _has_only_leading_dotdots(member.linkname)
    return member.isfile() or member.isdir()


def _has_only_leading_dotdots(target: str) -> bool:
    """A `..` after a name is unsafe: a later entry can make that name a link, which changes where the `..` leads."""
    after_leading = dropwhile(lambda part: part == "..", target.split("/"))
    return ".." not in after_leading


def _has_direct_path(member: tarfile.TarInfo, destination: str) -> bool:
    """Whether its path has no `..` and passes through no link. A chain of links can mislead tarfile's own filter."""
    if ".." in member.name.split("/"):
        return False
    parent = os.path.normpath(Path(destination, member.name).parent)
    return os.path.realpath(parent) == parent
