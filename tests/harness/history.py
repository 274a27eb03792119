"""A session's checkpoints, and what its tenant has in the store."""

import os
from contextlib import suppress
from pathlib import Path

from harness.cluster import eventually
from harness.objects import status
from harness.trail import folder_of
from thimble.v1.files_pb2 import ChangeKind

# All that an archive keeps: names, types, modes, times to the nanosecond, link targets and counts, and contents.
EXACT_INVENTORY = (
    r"cd / && find workspace $HOME -mindepth 1 -printf '%p %y %m %T@ %l' \( -type d -o -printf ' %n' \) -printf '\n'"
    " | sort && find workspace $HOME -type f -exec sha256sum {} + | sort"
)


def history(box):
    return list(box.ListHistory().checkpoints)


def checkpoint(box):
    """Has the files checkpointed as they are, and returns that checkpoint's id."""
    return history(box)[-1].id


def commands(listed):
    return [command.command for command in listed.commands]


def changes(listed):
    """Of a checkpoint or an undo, with the workspace's paths made relative."""
    return {
        changed.path.removeprefix("/workspace/"): ChangeKind.Name(changed.kind).removeprefix("CHANGE_KIND_").lower()
        for changed in listed.changes.paths
    }


def await_recorded(box):
    """Returns once the session would be restored with its files as they are."""
    latest = checkpoint(box)
    eventually(lambda: (status(box).get("saved") or {}).get("archive") == latest, every=0.3)


def stored_sizes(tenant, *folders):
    """The size of each object in these folders of the tenant, by default those of its archives."""
    top = folder_of(tenant)
    sizes = {}
    for folder in folders or ("packs", "sessions", "snapshots"):
        for parent, _, names in os.walk(top / folder):
            for path in (Path(parent) / name for name in names):
                with suppress(FileNotFoundError):
                    sizes[path.relative_to(top)] = path.stat().st_size
    return sizes


def stored_bytes(tenant):
    return sum(stored_sizes(tenant).values())


def is_stored(tenant, data):
    """Whether a pack holds these bytes, which must be too random to be compressed."""
    for name in stored_sizes(tenant, "packs"):
        with suppress(FileNotFoundError):
            if data in (folder_of(tenant) / name).read_bytes():
                return True
    return False
