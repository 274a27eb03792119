"""Large files and whole directories, in and out."""

import queue
import random
import zlib

from harness import eventually, refused
from harness.files import download_tree, local_tree, names, read, upload, upload_tree, write_tree
from harness.parts import Container, flat_gateway, flat_memory
from harness.values import MIB

KEY = b"-----BEGIN %s-----\nAAAA\n-----END %s-----\n" % ((b"PRIVATE KEY",) * 2)
PROJECT = {"src/app.py": b"print()\n", "link": "src/app.py", ".env.example": b"TOKEN=\n", "two words": b"\0\xff"}
SECRETS = {".env": b"TOKEN=1\n", "deploy/id_ed25519": KEY, "deploy/server.pem": KEY}


def test_a_gibibyte_round_trips_with_default_message_limits_and_flat_memory(tenant, box):
    block, sums = random.randbytes(MIB - 4), {"sent": 0, "received": 0}

    def parts():
        yield {"thread": box.thread, "path": "large"}
        for number in range(1024):
            data = number.to_bytes(4) + block
            sums["sent"] = zlib.crc32(data, sums["sent"])
            yield {"data": data}
        yield {"done": True}

    with flat_gateway(), flat_memory(Container.daemon(tenant, box), 32):
        stored = box.api.Upload(parts())
        for last in box.Download(path="large"):
            sums["received"] = zlib.crc32(last.data, sums["received"])
    assert (stored.size, last.size, last.sha256, sums["received"]) == (1 << 30, 1 << 30, stored.sha256, sums["sent"])


def test_an_interrupted_upload_leaves_the_old_file(tenant, box):
    box.Write(path="file", content=b"old")
    daemon = Container.daemon(tenant, box)

    for append in (False, True):
        first = {"thread": box.thread, "path": "file", "append": append, "data": b"n" * MIB}
        with refused("INTERRUPTED"):
            box.api.Upload([first])

        parts = queue.SimpleQueue()
        parts.put(first)
        call = box.api.Upload(iter(parts.get, None), future=True)
        eventually(lambda: (daemon.staged_bytes() or 0) > MIB // 2)
        assert read(box, "file") == b"old"
        call.cancel()
        parts.put(None)
        eventually(lambda: daemon.staged_bytes() == 0)
        assert download_tree(box) == {"file": b"old"}


def test_an_upload_into_a_full_disk_fails_and_leaves_the_old_file(new_tenant):
    box = new_tenant(template={"resources": {"disk": "16Mi"}}).open()
    box.Write(path="file", content=b"old")
    large = b"n" * 24 * MIB
    for append in (False, True):
        with refused("DISK_FULL"):
            upload(box, "file", large, append=append)
    with refused("DISK_FULL"):
        upload_tree(box, {"file": large})
    assert download_tree(box) == {"file": b"old"}
    assert upload(box, "file", large[: 8 * MIB]).size == 8 * MIB


def test_a_directory_upload_leaves_out_secrets_unless_asked_and_says_so(box):
    transfer = upload_tree(box, PROJECT | SECRETS, "careful")
    assert (transfer.files, list(transfer.secrets), transfer.secret_count) == (len(PROJECT), list(SECRETS), 3)
    assert download_tree(box, "careful") == PROJECT
    assert upload_tree(box, PROJECT | SECRETS, "all", include_secrets=True).secret_count == 0
    assert download_tree(box, "all") == PROJECT | SECRETS


def test_cp_copies_files_in_and_out(tenant, box, tmp_path):
    data, there = random.randbytes(5 * MIB), f"{box.thread}:"
    (tmp_path / "tool").write_bytes(data)
    (tmp_path / "tool").chmod(0o755)
    tenant.cli("cp", tmp_path / "tool", there + "bin/")
    tenant.cli("cp", there + "bin/tool", tmp_path / "back")
    assert ((tmp_path / "back").read_bytes() == data, (tmp_path / "back").stat().st_mode & 0o777) == (True, 0o755)

    tenant.cli("cp", "-", there + "piped", input=b"\0\xff", text=False)
    assert tenant.cli("cp", there + "piped", "-", text=False).stdout == b"\0\xff"
    for source, destination in ((there + "missing", tmp_path / "back"), (tmp_path / "missing", there + "piped")):
        assert tenant.cli("cp", source, destination, check=False).returncode == 1
    assert (local_tree(tmp_path) == {"tool": data, "back": data}, read(box, "piped")) == (True, b"\0\xff")


def test_cp_copies_directories_but_no_secrets_in_and_no_escaping_links_out(tenant, box, tmp_path):
    write_tree(tmp_path / "project", PROJECT | SECRETS)
    sent = tenant.cli("cp", tmp_path / "project", f"{box.thread}:project")
    assert [name for name in SECRETS if name in sent.stderr] == list(SECRETS)
    assert download_tree(box, "project") == PROJECT

    box.sh("ln -s /etc/passwd absolute; ln -s ../../outside relative", cwd="project")
    fetched = tenant.cli("cp", f"{box.thread}:project", tmp_path / "back")
    assert local_tree(tmp_path / "back") == PROJECT
    assert "absolute, relative" in fetched.stderr

    tenant.cli("cp", "--include-secrets", tmp_path / "project", f"{box.thread}:all")
    assert names(box, "all/deploy") == ["id_ed25519", "server.pem"]
