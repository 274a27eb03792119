"""The local side of copying files and directories."""

import os
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import IO, Generic, TypeVar

from thimble.v1.files_pb2 import UploadDirectoryRequest, UploadRequest

PIECE = 1 << 20
Upload = TypeVar("Upload", UploadRequest, UploadDirectoryRequest)


def pieces(first: Upload, source: IO[bytes]) -> Iterable[Upload]:
    """The messages of an upload. They can be sent again, unless the source is a pipe or the like."""
    return _Resendable(first, source) if source.seekable() else _messages(first, lambda _: source.read(PIECE))


class _Resendable(Generic[Upload]):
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
            return self._source.read(PIECE)


def _messages(first: Upload, read_at: Callable[[int], bytes]) -> Iterator[Upload]:
    yield first
    offset = 0
    while data := read_at(offset):
        yield type(first)(data=data)
        offset += len(data)
    yield type(first)(done=True)


def pack(directory: Path, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in sorted(os.listdir(directory)):
            tar.add(directory / name, name)
    archive.seek(0)


def unpack(archive: IO[bytes], directory: Path) -> list[str]:
    """The sandbox wrote the archive, so what could land or lead outside is left out. Returns those names."""
    left_out = []

    def confine(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        with suppress(tarfile.FilterError):
            if member.isfile() or member.isdir() or (member.issym() and _climbs_first(member.linkname)):
                parent = os.path.normpath(Path(destination, member.name).parent)
                # Nothing is made through a link, since a chain of them can mislead the filter.
                if ".." not in member.name.split("/") and os.path.realpath(parent) == parent:
                    return tarfile.data_filter(member, destination)
        left_out.append(member.name)
        return None

    archive.seek(0)
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=archive, mode="r:") as tar:
        tar.extractall(directory.resolve(), filter=confine)
    return left_out


def _climbs_first(target: str) -> bool:
    """A `..` after a name leads elsewhere once a later entry makes that name a link."""
    return ".." not in dropwhile(lambda part: part == "..", target.split("/"))
