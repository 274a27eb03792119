"""The streaming calls of FileService, on whole values."""

import io
import tarfile

PIECE = 1 << 20

# Names, types, modes, link targets and contents of all that a sandbox keeps.
INVENTORY = (
    "cd / && find workspace $HOME -mindepth 1 -printf '%p %y %m %l\\n' | sort"
    " && find workspace $HOME -type f -exec sha256sum {} + | sort"
)


def pieces(box, data, **first):
    yield {"thread": box.thread, **first}
    yield from ({"data": data[start : start + PIECE]} for start in range(0, len(data), PIECE))
    yield {"done": True}


def upload(box, path, data, **fields):
    return box.api.Upload(pieces(box, data, path=path, **fields))


def joined(parts):
    return b"".join(part.data for part in parts)


def read(box, path):
    return joined(box.Download(path=path))


def names(box, path="."):
    return [entry.path.rpartition("/")[2] for entry in box.List(path=path).entries]


def tar(entries):
    """An archive of the entries, in order. Bytes are a file's content, and a string is the text of a link."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as writer:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
                writer.addfile(info)
            else:
                info.size = len(content)
                writer.addfile(info, io.BytesIO(content))
    return archive.getvalue()


def upload_tree(box, entries, path=".", **fields):
    return box.api.UploadDirectory(pieces(box, tar(entries), path=path, **fields)).transfer


def download_tree(box, path=".", **fields):
    """The files and links of a directory, as `tar` takes them."""
    with tarfile.open(fileobj=io.BytesIO(joined(box.DownloadDirectory(path=path, **fields)))) as reader:
        return {
            info.name: info.linkname if info.issym() else reader.extractfile(info).read()
            for info in reader
            if not info.isdir()
        }


def local_tree(folder):
    """The same for a directory of this machine."""
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def write_tree(folder, entries):
    for name, content in entries.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
