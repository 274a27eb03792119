"""What archives share in the store, and what becomes of damage to it."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from harness import eventually, get, kubectl, outcome, refused, run
from harness.chunks import race_saves_and_sweeps
from harness.files import INVENTORY, joined
from harness.history import EXACT_INVENTORY, await_recorded, checkpoint, history, stored_bytes, stored_sizes
from harness.objects import await_phase, status
from harness.parts import Container, flat_gateway, flat_memory
from harness.trail import folder_of
from harness.values import MIB

# A snapshot that release 7573b92 wrote, of what hack/platforms/migration makes.
FORMAT_1 = Path(__file__).parent / "format-1"


def flip_a_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def exported(api, snapshot):
    """Each member's content, or the text of a link."""
    with tarfile.open(fileobj=io.BytesIO(joined(api.ExportSnapshot(id=snapshot))), mode="r:") as tar:
        return {each.name: each.linkname or tar.extractfile(each).read() for each in tar if not each.isdir()}


def give_to_gateway(tenant):
    run("chown", "-R", "65532", folder_of(tenant), check=False)


def test_a_tenants_sessions_and_forks_share_what_they_have_in_common_and_other_tenants_do_not(new_tenant, tenant, box):
    make = 'python3 -c \'import random; random.seed(1); open("big", "wb").write(random.randbytes(8 << 20))\''
    box.sh(make)
    snapshot = box.TakeSnapshot()
    assert 8 * MIB < snapshot.bytes <= stored_bytes(tenant) < 8.1 * MIB

    fork, twin = tenant.open(snapshot=snapshot.id), tenant.open()
    fork.sh("echo more >> big")
    twin.sh(make)
    digests = [each.sh("sha256sum big") for each in (fork, twin)]
    for each in (fork, twin):
        each.UpdateSession(suspend=True)
    assert stored_bytes(tenant) < 8.7 * MIB

    stranger = new_tenant()
    own = stranger.open()
    own.sh(make)
    checkpoint(own)
    assert stored_bytes(stranger) > 8 * MIB

    box.CloseSession()
    tenant.agent.DeleteSnapshot(id=snapshot.id)
    assert [each.sh("sha256sum big") for each in (fork, twin)] == digests
    for each in (fork, twin):
        each.CloseSession()
    eventually(lambda: stored_sizes(tenant) == {}, every=0.5)


def test_saves_that_race_with_sweeps_lose_nothing(tenant):
    race_saves_and_sweeps([tenant.open(), tenant.open()])


def test_damage_is_named_and_never_restored(tenant, box):
    box.sh("head -c 12000000 /dev/urandom > big")
    snapshot = box.TakeSnapshot().id
    box.sh("mv big /tmp/big; echo intact > file")
    box.EraseHistory()
    packs = sorted(name for name, size in stored_sizes(tenant, "packs").items() if size > MIB)
    first, last = (folder_of(tenant) / name for name in (packs[0], packs[-1]))

    # Damage that is seen beforehand costs the sandbox nothing.
    for damage in (lambda: flip_a_byte(first, MIB), lambda: first.write_bytes(b""), first.unlink):
        intact = first.read_bytes()
        damage()
        for call in (lambda: box.RestoreSnapshot(id=snapshot), lambda: exported(box.api, snapshot)):
            with refused("STORAGE_UNAVAILABLE") as failure:
                call()
            assert ("damaged" in failure.message, first.name in failure.message) == (True, True)
        first.write_bytes(intact)
        give_to_gateway(tenant)
        assert box.sh("ls") == "file\n"

    flip_a_byte(last, MIB)
    with refused("STORAGE_UNAVAILABLE") as failure:
        box.RestoreSnapshot(id=snapshot)
    assert last.name in failure.message
    for call in (lambda: box.Exec(command="ls"), box.TakeSnapshot):
        with refused("INTERRUPTED") as failure:
            call()
        assert "Restore the snapshot again, or undo" in failure.message
    box.Undo()
    assert box.sh("ls; cat file") == "file\nintact\n"

    # A later save does not share the damaged chunk.
    digest = box.sh("mv /tmp/big .; sha256sum big")
    box.UpdateSession(suspend=True)
    assert box.sh("sha256sum big") == digest


def test_a_suspension_stores_the_files_again_if_their_chunks_have_been_deleted(tenant, box):
    digest = box.sh("head -c 1000000 /dev/urandom > file; sha256sum file")
    checkpoint(box)
    shutil.rmtree(folder_of(tenant) / "packs")
    box.UpdateSession(suspend=True)
    assert box.sh("sha256sum file") == digest


def test_a_snapshot_is_exported_as_a_plain_tar(tenant, box, tmp_path):
    box.sh("mkdir d && echo one > d/a && ln d/a hard && ln -s d/a soft && echo home > ~/file")
    box.sh("touch -d @1700000000.123456789 d/a")
    snapshot = box.TakeSnapshot().id
    assert exported(box.api, snapshot) == {
        "workspace/d/a": b"one\n",
        "workspace/hard": "workspace/d/a",
        "workspace/soft": "d/a",
        "home/file": b"home\n",
    }
    tenant.cli("snapshot", "export", snapshot, tmp_path / "files.tar")
    run("tar", "-xf", "files.tar", cwd=tmp_path)
    assert (tmp_path / "workspace/hard").stat().st_mtime_ns == 1700000000_123456789
    assert tenant.cli("snapshot", "export", "absent", tmp_path / "none.tar", check=False).returncode != 0
    assert not (tmp_path / "none.tar").exists()


def test_what_the_last_release_stored_opens_whole(tenant, box):
    snapshot = "20270101-000000-000-000000000001"
    shutil.copytree(FORMAT_1, folder_of(tenant) / "snapshots" / snapshot, ignore=shutil.ignore_patterns("inventory"))
    give_to_gateway(tenant)
    expected = (FORMAT_1 / "inventory").read_text()
    box.RestoreSnapshot(id=snapshot)
    fork = tenant.open(snapshot=snapshot)
    assert [each.sh(INVENTORY) for each in (box, fork)] == [expected] * 2
    members = exported(box.api, snapshot)
    assert (members["workspace/hard"], members["workspace/src/a"]) == (b"one\n", "workspace/hard")

    tenant.agent.DeleteSnapshot(id=snapshot)
    fork.UpdateSession(suspend=True)
    assert fork.sh(INVENTORY) == expected


@pytest.mark.alone
def test_memory_stays_flat_for_a_file_of_five_gigabytes(new_tenant):
    """Most of it is a hole, which takes the same way through a save. The benchmark has one with none."""
    tenant = new_tenant(template={"resources": {"disk": "6Gi"}})
    box = tenant.open()
    with flat_gateway(), flat_memory(Container.daemon(tenant, box), 48):
        box.sh("head -c 400M /dev/urandom > large; truncate -s 5G large; echo end >> large")
        facts = "stat -c '%s %y' large; head -c 400M large | cksum; tail -c 4 large; du -m large"
        before = box.sh(facts).split()
        box.RestoreSnapshot(id=box.TakeSnapshot().id)
    after = box.sh(facts).split()
    assert (after[:-2], int(after[-2]) < 410) == (before[:-2], True)


@pytest.mark.parametrize("template", [{}, {"workspace": {"volumeClaim": {"size": "1Gi"}}}], ids=["pod", "volume"])
def test_a_session_that_is_made_again_from_a_backup_has_its_files_and_history(new_tenant, template, tmp_path):
    tenant = new_tenant(template=template)
    box = tenant.open()
    box.sh("echo first > file")
    point = checkpoint(box)
    box.sh("echo second > file; echo home > ~/file")
    before = box.sh(EXACT_INVENTORY)
    checkpoint(box) if template else await_recorded(box)

    def dump():
        session = get("sandboxsession", box.session.name)
        return "thimble.dev/stored-as" in session["metadata"].get("annotations", {}) and session

    backup = eventually(dump, every=0.3)
    for folder in ("sessions", "packs"):
        shutil.copytree(folder_of(tenant) / folder, tmp_path / folder)
    box.CloseSession()
    eventually(lambda: stored_sizes(tenant) == {}, every=0.3)
    for folder in ("sessions", "packs"):
        shutil.copytree(tmp_path / folder, folder_of(tenant) / folder, dirs_exist_ok=True)
    give_to_gateway(tenant)

    # A copy under another thread's name gets none of it.
    other = backup | {"metadata": backup["metadata"] | {"name": f"{box.session.name}-b"}}
    kubectl("create", "-f", "-", input=json.dumps(other | {"spec": backup["spec"] | {"thread": "other"}}))
    eventually(lambda: outcome(box.api.GetSession, thread="other") == "OK")
    assert box.api.Exec(thread="other", command="ls").stdout == b""

    kubectl("create", "-f", "-", input=json.dumps(backup))
    eventually(lambda: outcome(box.GetSession) == "OK")
    await_phase(box, "Suspended")
    result = box.Exec(command=EXACT_INVENTORY)
    assert (result.stdout.decode(), "restored from a backup" in result.notices[0]) == (before, True)
    assert result.incarnation != box.session.incarnation
    assert point in [each.id for each in history(box)]
    box.Undo(to=point)
    box.UpdateSession(suspend=True)
    assert (box.sh("cat file"), status(box).get("durable", False)) == ("first\n", bool(template))
    assert dump()["metadata"]["annotations"]["thimble.dev/stored-as"] == dump()["metadata"]["uid"]
