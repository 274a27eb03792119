"""An idle session gives up its pod and keeps its files."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from harness import eventually, get, kubectl, outcome, refused
from harness.clock import throughout
from harness.files import INVENTORY
from harness.objects import await_phase, condition, status
from harness.parts import Container, kill_gateway
from harness.trail import stored

IDLE = 3
ASKS = {"extends": "open", "rules": [{"name": "publish", "verdict": "ask", "match": ["publish ..."]}]}
PROJECT = """
python -m venv --without-pip .venv
echo 'word = "kept"' > $(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/mine.py
head -c 3000000 /dev/urandom > random.bin
mkdir -p empty sealed && echo x > sealed/file && chmod 400 sealed/file && chmod 500 sealed
ln -s missing dangling && echo home > ~/.profile && echo scratch > /tmp/scratch
"""


def is_gone(pod):
    return get("pod", pod["metadata"]["name"]) is None


def test_an_idle_session_resumes_on_a_warm_pod_with_the_same_files(new_tenant):
    tenant = new_tenant(template={"warm": 1})
    box = tenant.open(idle_timeout=f"{IDLE}s")
    hold = box.StartProcess(command="sleep 600")
    box.sh(f"set -e{PROJECT}")
    box.sh("setsid sleep 600 >/dev/null 2>&1 &")
    before, first = box.sh(INVENTORY), tenant.pod_of(box.session.name)
    box.ControlProcess(process_id=hold.id, control={"cancel": True})

    await_phase(box, "Suspended")
    eventually(lambda: is_gone(first), every=0.5)
    tenant.await_warm()
    (warm,) = tenant.pods()

    result = box.Exec(command=INVENTORY, options={"incarnation": box.session.incarnation})
    assert result.stdout.decode() == before
    assert list(result.notices) == [
        "The sandbox was suspended and resumed. Its workspace and home are intact, /tmp was emptied, "
        "and 1 processes were stopped."
    ]
    result = box.Exec(command="source .venv/bin/activate; python -c 'import mine; print(mine.word)'; ls /tmp")
    assert (result.stdout, list(result.notices)) == (b"kept\n", [])
    eventually(lambda: status(box)["podUid"] == warm["metadata"]["uid"], every=0.5)


def test_commands_that_race_with_suspension_each_run_once(box):
    with ThreadPoolExecutor() as pool:
        suspensions = pool.submit(lambda: [box.UpdateSession(suspend=True) for _ in range(3)])
        results = []
        while not suspensions.done():
            command = f"echo {len(results)} >> log"
            results.append(box.Exec(command=command, options={"incarnation": box.session.incarnation}))
            # Leaves a gap between commands, so that suspensions fall both during them and between them.
            wait([suspensions], timeout=0.02)
        suspensions.result()
    # A suspension by hand stops a command that is running, and its result says so.
    stopped = {number for number, result in enumerate(results) if result.exit_code != 0}
    log = [int(line) for line in box.sh("cat log").split()]
    assert len(stopped) <= 3
    assert log == sorted({*log})
    assert {*log} | stopped == {*range(len(results))}


def test_commands_that_come_just_as_a_session_goes_idle_are_not_lost(tenant):
    idle = 1
    box = tenant.open(idle_timeout=f"{idle}s")
    options = {"incarnation": box.session.incarnation}
    # From just before the timeout until the suspension is well under way.
    pauses = [idle * share for share in (0.98, 1.0, 1.02, 1.05, 1.1, 1.3, 2)]
    for pause in pauses:
        time.sleep(pause)
        box.sh(f"echo {pause} >> log", options=options)
    await_phase(box, "Suspended")
    result = box.Exec(command="cat log", options=options)
    assert result.notices, "the command met no suspension"
    assert result.stdout.decode().split() == [str(pause) for pause in pauses]


def test_commands_terminals_approvals_and_keep_alives_hold_off_idleness(new_tenant):
    tenant = new_tenant(ASKS)
    box = tenant.open(idle_timeout=f"{IDLE}s")
    process = box.StartProcess(command="echo here > /tmp/mark; sleep 600")

    def outlasts_idleness(meanwhile=lambda: None):
        throughout(IDLE + 2, meanwhile, every=0.5)
        # A suspension would have emptied /tmp.
        return box.Exec(command="cat /tmp/mark").stdout == b"here\n"

    assert outlasts_idleness(), "a running command"
    terminal = box.StartProcess(argv=["cat"], terminal={"rows": 24, "columns": 80}, open_stdin=True)
    box.ControlProcess(process_id=process.id, control={"cancel": True})
    assert outlasts_idleness(), "an open terminal"
    with refused("APPROVAL_REQUIRED") as asked:
        box.Exec(command="publish")
    box.ControlProcess(process_id=terminal.id, control={"cancel": True})
    assert outlasts_idleness(), "a pending approval"
    tenant.approver.DecideApproval(id=asked.metadata["approval"], approve=False)
    assert outlasts_idleness(box.KeepAlive), "keep-alives"
    await_phase(box, "Suspended")


def test_work_does_not_hold_off_the_ttl_which_can_be_raised_up_to_the_maximum(new_tenant):
    tenant = new_tenant(template={"maxTtl": "1h"})
    box = tenant.open(ttl="10m")
    raised = box.UpdateSession(ttl="1h")
    assert raised.expires_at.seconds - raised.created_at.seconds == 3600
    with refused("NOT_GRANTED"):
        box.UpdateSession(ttl="61m")

    box.StartProcess(command="sleep 600")
    ttl = int(time.time()) - raised.created_at.seconds + 2
    kubectl("patch", "sandboxsession", box.session.name, "--type=merge", "-p", f'{{"spec": {{"ttl": "{ttl}s"}}}}')
    await_phase(box, "Expired")
    with refused("SESSION_EXPIRED"):
        box.KeepAlive()
    eventually(lambda: tenant.pods() == [], every=0.5)


def test_a_session_suspended_by_hand_frees_its_quota_and_keeps_its_image(new_tenant):
    tenant = new_tenant(quota={"sessions": 1})
    box = tenant.open()
    box.sh("echo kept > file")
    kubectl("patch", "sandboxsession", box.session.name, "--type=merge", "-p", '{"spec": {"suspended": true}}')
    await_phase(box, "Suspended")

    tenant.set_template(image="testbed.local/busybox:1")
    other = eventually(lambda: tenant.pods() == [], every=0.5) and tenant.open()
    with refused("QUOTA_EXCEEDED"):
        box.Exec(command="true")
    other.CloseSession()
    await_phase(box, "Ready")
    assert box.sh('python -c \'print(open("file").read(), end="")\'') == "kept\n"
    assert not get("sandboxsession", box.session.name)["spec"].get("suspended")


def test_the_pod_stays_and_works_while_its_files_cannot_be_saved(new_tenant):
    tenant = new_tenant(quota={"storage": "1Mi"})
    box = tenant.open(idle_timeout=f"{IDLE}s")
    box.sh("head -c 2000000 /dev/urandom > big; echo here > /tmp/mark")

    def saving():
        return condition(get("sandboxsession", box.session.name), "Saved")

    eventually(lambda: saving()["reason"] == "SaveFailed", every=0.5)
    assert "storage quota" in saving()["message"]
    with refused("STORAGE_UNAVAILABLE") as failure:
        box.UpdateSession(suspend=True)
    assert "storage quota" in failure.message
    assert box.sh("cat /tmp/mark; wc -c < big; rm big") == "here\n2000000\n"

    await_phase(box, "Suspended")
    assert (saving()["status"], saving()["message"]) == ("True", "")


def test_hard_links_and_holes_come_back_no_larger_than_the_disk_that_held_them(new_tenant):
    box = new_tenant(template={"resources": {"disk": "64Mi"}}).open()
    box.sh("head -c 20000000 /dev/urandom > a; for n in b c d; do ln a $n; done; truncate -s 60M e f g; echo end >> g")
    facts = "stat -c '%n %h %s' *; sha256sum *; du -sm . | cut -f1"
    before = box.sh(facts)
    box.UpdateSession(suspend=True)
    assert box.sh(facts) == before


def test_a_pod_is_not_released_with_a_directory_left_out_of_its_archive(box):
    box.sh("mkdir -p $(printf 'd/%.0s' $(seq 300))")
    with refused("STORAGE_UNAVAILABLE") as failure:
        box.UpdateSession(suspend=True)
    assert "nested too deep" in failure.message
    box.sh("rm -r d")
    assert box.UpdateSession(suspend=True).phase == "Suspended"


@pytest.mark.alone
def test_the_sweep_spares_the_files_of_a_session_that_cannot_be_read(tenant, box):
    def set_ttl(ttl):
        kubectl("patch", "sandboxsession", box.session.name, "--type=merge", "-p", json.dumps({"spec": {"ttl": ttl}}))

    box.sh("echo kept > file")
    box.UpdateSession(suspend=True)
    saved = stored(tenant).parent / "sessions"
    (own,) = saved.iterdir()
    orphan = shutil.copytree(own, saved / "no-such-session")
    for path in saved.rglob("*"):
        os.chown(path, saved.stat().st_uid, saved.stat().st_gid)
        os.utime(path, (0, 0))
    set_ttl("99999d")
    # A gateway tidies the store when it starts.
    kill_gateway(Container.gateway())
    eventually(lambda: not orphan.exists())
    set_ttl("1h")
    eventually(lambda: outcome(box.GetSession) == "OK")
    assert box.sh("cat file") == "kept\n"
