"""What survives when a sandbox's pod is evicted or lost."""

import json

from harness import SANDBOXES, eventually, get, kubectl, refused
from harness.faults import lose
from harness.objects import status


def lose_pod(tenant, box):
    eventually(lambda: status(box)["phase"] == "Ready", every=0.5)
    pod = tenant.pod_of(box.session.name)
    lose(pod)
    await_other_pod(box, pod["metadata"]["name"])


def await_other_pod(box, old):
    eventually(lambda: (now := status(box))["phase"] == "Ready" and now["podName"] != old, every=0.5)


def test_a_lost_pod_is_replaced_from_its_checkpoint_and_the_caller_learns_from_when(new_tenant):
    tenant = new_tenant(template={"workspace": {"checkpointInterval": "2s"}})
    box = tenant.open()
    box.sh("echo early > early")
    # A checkpoint that began while the command ran is followed by another.
    first = eventually(lambda: status(box).get("saved"), every=0.5)
    box.sh("true")
    eventually(lambda: status(box)["saved"] != first, every=0.5)
    tenant.set_template(workspace={"checkpointInterval": "1h"})
    kubectl("wait", f"sandboxtemplate/{tenant.id}", "--for=jsonpath={.status.observedGeneration}=2")
    box.sh("echo late > late")
    lose_pod(tenant, box)

    saved = status(box)["saved"]
    with refused("INCARNATION_CHANGED") as refusal:
        box.Exec(command="touch ran", options={"incarnation": box.session.incarnation})
    assert saved["cause"] == "Checkpoint"
    assert f"Files were restored as of {saved['at'][:19]}Z" in refusal.message
    assert box.sh("ls; cat early", options={"incarnation": refusal.metadata["incarnation"]}) == "early\nearly\n"
    assert box.GetSession().loss in refusal.message


def test_a_pod_lost_before_any_checkpoint_begins_empty_and_says_so(tenant, box):
    box.sh("echo gone > file")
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
