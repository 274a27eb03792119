"""What a sandbox pod tells a network plugin and a service mesh."""

from harness import eventually, web, world
from harness.objects import await_reason

SESSION_UID = "thimble.dev/session-uid"


def test_a_pod_gets_a_label_of_its_own_only_once_a_direct_rule_needs_it(new_tenant, site):
    rule = {"cidrs": [f"{world.OTHER}/32"]}
    tenant = new_tenant(template={"egressOnRequest": [rule]})
    address = f"{world.OTHER}:{site.http}"

    def labels(box):
        return tenant.pod_of(box.session.name)["metadata"]["labels"]

    box = tenant.open()
    assert SESSION_UID not in labels(box)
    box.UpdateSession(egress={"rules": [rule]})
    eventually(lambda: web.reachable(box, address) == [address])
    assert SESSION_UID in labels(box)


def test_a_sandbox_keeps_service_meshes_out_and_its_template_cannot_invite_one(tenant, box):
    metadata = tenant.pod_of(box.session.name)["metadata"]
    assert metadata["labels"]["sidecar.istio.io/inject"] == "false"
    assert metadata["annotations"]["linkerd.io/inject"] == "disabled"
    tenant.set_template(podTemplate={"metadata": {"labels": {"sidecar.istio.io/inject": "true"}}})
    await_reason(tenant.id, "TemplateInvalid", kind="sandboxtemplate")
