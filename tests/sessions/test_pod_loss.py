"""What survives when a sandbox's pod is evicted or lost."""

import json
from contextlib import contextmanager

import pytest

from harness import SANDBOXES, eventually, get, kubectl, outcome, refused
from harness.faults import await_other_pod, lose_pod
from harness.history import await_recorded, checkpoint
from harness.objects import await_phase, status
from harness.parts import Container


def write_unsaved(tenant, box, name):
    """Makes a file from the node, so that no checkpoint follows."""
    eventually(lambda: status(box)["phase"] == "Ready", every=0.2)
    (Container.daemon(tenant, box).path / "root/workspace" / name).write_text("unsaved")


def test_a_lost_pod_is_replaced_from_its_checkpoint_and_the_caller_learns_from_when(new_tenant):
    tenant = new_tenant()
    box = tenant.open()
    box.sh("echo early > early")
    await_recorded(box)
    write_unsaved(tenant, box, "late")
    lose_pod(tenant, box)

    saved = status(box)["saved"]
    with refused("INCARNATION_CHANGED") as refusal:
        box.Exec(command="touch ran", options={"incarnation": box.session.incarnation})
    assert saved["cause"] == "Checkpoint"
    assert f"Files were restored as of {saved['at'][:19]}Z" in refusal.message
    assert box.sh("ls; cat early", options={"incarnation": refusal.metadata["incarnation"]}) == "early\nearly\n"
    assert box.GetSession().loss in refusal.message


def test_a_pod_lost_before_any_checkpoint_begins_empty_and_says_so(tenant, box):
    write_unsaved(tenant, box, "gone")
    lose_pod(tenant, box)
    with refused("INCARNATION_CHANGED") as refusal:
        box.Exec(command="ls", options={"incarnation": box.session.incarnation})
    assert "No checkpoint had been saved" in refusal.message
    assert box.sh("ls") == ""


def test_an_evicted_pod_hands_its_files_to_the_next(tenant, box):
    box.sh("echo kept | tee file ~/file")
    box.StartProcess(command="sleep 600")
    name = tenant.pod_of(box.session.name)["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{SANDBOXES}/pods/{name}/eviction"
    kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
    await_other_pod(box, name)

    result = box.Exec(command="cat file ~/file", options={"incarnation": box.session.incarnation})
    assert result.stdout == b"kept\nkept\n"
    assert "moved to another pod" in result.notices[0]
    # Long before its grace period of two minutes ends, so a drain is not held up.
    eventually(lambda: get("pod", name) is None, within=30, every=0.5)


def test_a_volume_claim_keeps_files_across_loss_and_suspension_and_ends_with_its_session(new_tenant):
    tenant = new_tenant(template={"workspace": {"volumeClaim": {"size": "1Gi"}}})
    box = tenant.open()
    same = {"incarnation": box.session.incarnation}
    box.sh("echo kept | tee file ~/file")
    claim = "session-" + get("sandboxsession", box.session.name)["metadata"]["uid"]
    assert get("pvc", claim)["spec"]["resources"] == {"requests": {"storage": "1Gi"}}

    lose_pod(tenant, box)
    result = box.Exec(command="cat file ~/file", options=same)
    assert result.stdout == b"kept\nkept\n"
    assert "Its workspace and home are intact" in result.notices[0]
    box.UpdateSession(suspend=True)
    assert box.sh("cat file ~/file", options=same) == "kept\nkept\n"

    box.CloseSession()
    eventually(lambda: get("pvc", claim) is None, every=0.5)


def test_autoscalers_may_evict_a_warm_pod_but_not_a_claimed_one(new_tenant):
    def advice(pod):
        keys = ("cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt")
        return [pod["metadata"]["annotations"].get(key) for key in keys]

    tenant = new_tenant(template={"warm": 1})
    tenant.await_warm()
    assert [advice(pod) for pod in tenant.pods()] == [["true", None]]
    assert advice(tenant.pod_of(tenant.open().session.name)) == ["false", "true"]


VOLUME = {"volumeClaim": {"size": "1Gi"}}


def test_a_sessions_files_stay_where_they_are_whatever_becomes_of_its_template(new_tenant):
    tenant = new_tenant(template={"workspace": VOLUME})
    on_volume = tenant.open()
    tenant.set_template(workspace={})
    in_pod = tenant.open()
    for number, workspace in enumerate([{}, VOLUME, {}]):
        for box in (on_volume, in_pod):
            box.sh(f"touch {number}", options={"incarnation": box.session.incarnation})
            box.UpdateSession(suspend=True)
        tenant.set_template(workspace=workspace)
        assert [len(box.sh("ls").split()) for box in (on_volume, in_pod)] == [number + 1] * 2
    assert [status(box).get("durable") for box in (on_volume, in_pod)] == [True, None]


def test_a_volume_claim_that_was_deleted_is_reported_as_a_loss(new_tenant):
    box = new_tenant(template={"workspace": VOLUME}).open()
    box.sh("touch gone")
    box.UpdateSession(suspend=True)
    kubectl("delete", "pvc", "session-" + get("sandboxsession", box.session.name)["metadata"]["uid"])
    with refused("INCARNATION_CHANGED") as refusal:
        box.Exec(command="ls", options={"incarnation": box.session.incarnation})
    assert "volume claim was deleted" in refusal.message


def test_a_loss_is_told_even_if_the_session_is_suspended_before_its_next_command(tenant, box):
    write_unsaved(tenant, box, "gone")
    lose_pod(tenant, box)
    box.UpdateSession(suspend=True)
    # A file call has no field for it, so it does not count as having told.
    assert "pod was lost" in tenant.cli("files", "stat", box.thread, "gone", check=False).stderr
    box.UpdateSession(suspend=True)
    lost, resumed = box.Exec(command="true").notices
    assert ("pod was lost" in lost, "suspended and resumed" in resumed, "intact" in resumed) == (True, True, False)

    eventually(lambda: tenant.cli("files", "stat", box.thread, ".").stderr == "", every=0.5)
    box.UpdateSession(suspend=True)
    (resumed,) = box.Exec(command="true").notices
    assert "are intact" in resumed


def test_a_checkpoint_and_a_suspension_keep_what_its_mode_shuts_out_with_that_mode(new_tenant):
    tenant = new_tenant()
    box = tenant.open()
    box.sh("mkdir -p d/e && echo a > f && echo b > d/e/g && chmod 000 f d/e/g d/e d")
    await_recorded(box)
    assert box.sh("stat -c %a f d") == "0\n0\n"
    lose_pod(tenant, box)
    checkpoint(box)
    box.sh("chmod 700 d d/e; rm -r d/e f; chmod 000 d")
    box.Undo()
    box.UpdateSession(suspend=True)
    open_all = "for name in f d d/e d/e/g; do stat -c %a $name; chmod 700 $name; done; cat f d/e/g"
    assert box.sh(open_all).split() == ["0", "0", "0", "0", "a", "b"]


def test_results_and_the_session_say_so_while_files_are_not_being_saved(new_tenant):
    tenant = new_tenant(quota={"storage": "1Mi"})
    box = tenant.open()

    def warning():
        return " ".join(box.Exec(command="true").notices)

    box.sh("head -c 2000000 /dev/urandom > big")
    assert "not being saved" in eventually(warning, every=0.5)
    assert all("storage quota" in text for text in (warning(), box.GetSession().save_error))
    assert "storage quota" in tenant.cli("sessions").stdout

    box.sh("rm big; mkdir -p $(printf 'd/%.0s' $(seq 300))")
    eventually(lambda: "/workspace/d/d/" in box.GetSession().save_error, every=0.5)
    assert warning().startswith("Some of the sandbox's files are not being saved")
    box.sh("rm -r d")
    eventually(lambda: box.GetSession().save_error == "", every=0.5)
    assert (warning(), box.GetSession().saved_at.seconds > 0) == ("", True)


@contextmanager
def held_by_finalizer(kind, name):
    def set_finalizers(names):
        patch = json.dumps({"metadata": {"finalizers": names}})
        kubectl("patch", kind, name, "--type=merge", "-p", patch)

    set_finalizers(["example.com/hold"])
    try:
        yield
    finally:
        set_finalizers(None)


@pytest.mark.parametrize("kind", ["pod", "sandboxsession"])
def test_someones_finalizer_holds_neither_a_session_nor_its_quota(new_tenant, kind):
    tenant = new_tenant(quota={"sessions": 1})
    box = tenant.open()
    box.sh("echo kept > file")
    name = tenant.pod_of(box.session.name)["metadata"]["name"] if kind == "pod" else box.session.name
    with held_by_finalizer(kind, name):
        if kind == "pod":
            box.UpdateSession(suspend=True)
            await_phase(box, "Suspended")
            assert box.sh("cat file", deadline=40) == "kept\n"
        box.CloseSession()
        eventually(lambda: outcome(tenant.agent.OpenSession, thread="next") == "OK", within=40, every=0.5)
        assert len(tenant.pods()) == 1
