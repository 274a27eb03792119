"""Trials of the store that run both on the volume and in a bucket."""

from concurrent.futures import ThreadPoolExecutor

from harness.api import refusal
from harness.history import checkpoint, history
from harness.stand_in import UNSCHEDULED, field, stand_in

# Messages of the daemon's Transfer call.
READY, SCANNED = field(1, b""), field(3, b"")
SCAN_TAG = 3 << 3 | 2
# A pack begins with a line and a count, and then has each chunk's id and size.
FIRST_ID = slice(len(b"thimble pack 2\n") + 4, len(b"thimble pack 2\n") + 36)

ROUNDS = 8
# The same few contents come again and again, so that each save wants chunks that a sweep is about to take.
MAKE = 'python3 -S -c \'import random; random.seed({}); open("file", "wb").write(random.randbytes(700000))\''


def race_saves_and_sweeps(boxes):
    """Each session saves, erases its history, which sweeps the tenant's chunks, and reads back what it saved."""

    def work(box):
        for number in range(ROUNDS):
            digest = box.sh(f"{MAKE.format(number % 2)}; sha256sum file")
            point = checkpoint(box)
            box.sh("rm file")
            box.Undo(to=point)
            assert box.sh("sha256sum file; rm file") == digest
            box.EraseHistory()

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, boxes))


def found(*, listing_id=None, content=None):
    """A reply that names one part of the workspace, or that brings one chunk."""
    if content is not None:
        return field(2, field(2, content))
    return field(2, field(3, b"\x08\x01" + field(2, listing_id)))


def scanning(replies, heard=None):
    """An answer to Transfer, which gives these replies once it is asked to scan. It adds what it is sent to `heard`."""

    def answer(context):
        yield READY
        for request in context.requests:
            if heard is not None:
                heard.append(request)
            if request[0] == SCAN_TAG:
                yield from replies()

    return answer


def try_to_steal_chunks(tenant, read_pack, folder):
    """A daemon names a chunk of another thread of its own tenant, and one that no one has."""
    victim = tenant.open()
    victim.sh("echo private > file")
    checkpoint(victim)
    real_id = read_pack()[FIRST_ID]
    tenant.set_template(**UNSCHEDULED)
    heard, refusals = [], []
    with stand_in(tenant, folder) as daemon:
        for guess in (real_id, bytes(32)):
            daemon.answers["Transfer"] = scanning(lambda guess=guess: [found(listing_id=guess), SCANNED], heard)
            refusals.append(refusal(daemon.box.TakeSnapshot, deadline=30))
        assert history(daemon.box) == []
    # Nothing tells it which of the two exists.
    assert (refusals[0].reason, refusals[0]) == ("SANDBOX_FAULT", refusals[1])
    assert (len(heard) >= 2, real_id in b"".join(heard)) == (True, False)
    assert list(tenant.agent.ListSnapshots().snapshots) == []
