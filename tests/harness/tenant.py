"""A tenant of a test's own, so that tests can run side by side."""

import os
import secrets
import subprocess
from collections import defaultdict
from contextlib import contextmanager

from harness.api import Api, Box, outcome
from harness.cluster import SANDBOXES, apply, eventually, get, kubectl, run, unique
from harness.values import sha256

PYTHON = "testbed.local/python:1"
BUSYBOX = "testbed.local/busybox:1"
# A failed pull may pass, so an open waits for it. With this, a missing image is a lasting fault.
NEVER_PULL = {"podTemplate": {"spec": {"containers": [{"name": "sandbox", "imagePullPolicy": "Never"}]}}}
ROLES = ("agent", "approver", "auditor", "admin")


def resource(kind, name, spec):
    metadata = {"name": name} if kind == "SandboxTenant" else {"name": name, "namespace": SANDBOXES}
    return {"apiVersion": "thimble.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}


class Tenant:
    """Has an API key for each role, and one template, which is also named `id`.

    `policy` is a name or a spec. `template` and `spec` add to the specs of the template and the tenant.
    """

    def __init__(self, policy="open", template=None, **spec):
        self.id = unique("t")
        self.keys = {role: f"thimble_{secrets.token_urlsafe(32)}" for role in ROLES}
        self.agent, self.approver, self.auditor, self.admin = (Api(self.keys[role]) for role in ROLES)
        self.owned = defaultdict(set)
        self.template = {"image": PYTHON, "warm": 0, "policy": policy if isinstance(policy, str) else self.id}
        self.template |= template or {}
        keys = [
            {"role": role, "apiKey": {"name": role, "sha256": sha256(key.encode())}} for role, key in self.keys.items()
        ]
        self.spec = {"templates": [self.id], **spec, "access": keys + spec.get("access", [])}
        policies = [] if isinstance(policy, str) else [resource("CommandPolicy", self.id, policy)]
        try:
            self.apply(
                *policies,
                resource("SandboxTemplate", self.id, self.template),
                resource("SandboxTenant", self.id, self.spec),
            )
            eventually(self._is_known)
        except BaseException:
            # The caller gets no tenant to delete.
            self.delete()
            raise

    def _is_known(self):
        return outcome(self.agent.ListSessions) in ("OK", "TENANT_REQUIRED")

    def apply(self, *objects, namespace=SANDBOXES, **options):
        """Applies objects, which are deleted with the tenant."""
        for item in objects:
            self.owned[namespace].add(f"{item['kind']}/{item['metadata']['name']}")
        return apply(*objects, namespace=namespace, **options)

    def set_policy(self, spec, name=None):
        self.apply(resource("CommandPolicy", name or self.id, spec))
        return name or self.id

    def set_template(self, **changes):
        self.template |= changes
        self.apply(resource("SandboxTemplate", self.id, self.template))

    def set_spec(self, **changes):
        self.spec |= changes
        self.apply(resource("SandboxTenant", self.id, self.spec))

    def add_service_account(self):
        """Gives the agent role to a new service account, which is also named `id`, and returns its token."""
        self.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": self.id}})
        entry = {"role": "agent", "serviceAccount": {"namespace": SANDBOXES, "name": self.id}}
        self.set_spec(access=[*self.spec["access"], entry])
        return kubectl("create", "token", self.id, "--audience=thimble", "--duration=24h").stdout.strip()

    def apply_session(self, name=None, **spec):
        name = name or unique("s")
        self.apply(resource("SandboxSession", name, {"tenant": self.id, "thread": name, **spec}))
        return name

    def open(self, thread=None, **fields):
        thread = thread or unique("thread")
        return Box(self.agent, thread, self.agent.OpenSession(thread=thread, **fields).session)

    def pods(self):
        """The pods of its template that are not being deleted."""
        pods = get("pods", selector=f"thimble.dev/template={self.id}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def pod_of(self, session_name):
        (pod,) = (pod for pod in self.pods() if pod["metadata"]["labels"].get("thimble.dev/session") == session_name)
        return pod

    def await_warm(self):
        warm = self.template["warm"]
        kubectl("wait", f"sandboxtemplate/{self.id}", f"--for=jsonpath={{.status.warm}}={warm}", "--timeout=120s")

    def cli(self, *args, role="agent", **options):
        return run("thimble", *args, env=os.environ | {"THIMBLE_TOKEN": self.keys[role]}, **options)

    @contextmanager
    def spawn(self, *args, role="agent", through=(), **popen):
        """Runs the CLI in the background, and kills it at the end. `through` is a program to start it with."""
        env = os.environ | {"THIMBLE_TOKEN": self.keys[role]}
        with subprocess.Popen([*through, "thimble", *args], env=env, **popen) as process:
            try:
                yield process
            finally:
                process.kill()

    def delete(self):
        for api in (self.agent, self.approver, self.auditor, self.admin):
            api.channel.close()
        kubectl("delete", "sandboxsessions", f"--field-selector=spec.tenant={self.id}", "--wait=false")
        for namespace, names in self.owned.items():
            # Policies go last. If this is cut short, a template without its policy would fail `thimble doctor`.
            ordered = sorted(names, key=lambda name: (name.startswith("CommandPolicy/"), name))
            kubectl("delete", *ordered, "--ignore-not-found", "--wait=false", namespace=namespace)
