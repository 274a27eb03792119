"""Ways to hurt sandboxes, and the local cluster's install. The second kind is only for tests marked `alone`."""

import signal
from contextlib import contextmanager, suppress

from harness.clock import throughout
from harness.cluster import HACK, SYSTEM, eventually, kubectl, run
from harness.load import persist
from harness.objects import status
from harness.parts import Container, leader, parts


def lose(pod):
    """As when its node fails. Even a forced deletion alone would leave time to save the files."""
    if daemon := Container.find(pod):
        with suppress(ProcessLookupError):
            daemon.signal(signal.SIGSTOP)
    kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--grace-period=0", "--ignore-not-found")


def lose_pod(tenant, box):
    """Returns once the session has another."""
    eventually(lambda: status(box)["phase"] == "Ready", every=0.5)
    pod = tenant.pod_of(box.session.name)
    lose(pod)
    await_other_pod(box, pod["metadata"]["name"])


def await_other_pod(box, old):
    eventually(lambda: (now := status(box))["phase"] == "Ready" and now["podName"] != old, every=0.5)


def victim(choose):
    """A pod and its process. The pod's status may be behind an earlier kill."""
    return eventually(
        lambda: (pod := choose()) and (process := Container.find(pod)) and (pod, process), within=330, every=1
    )


@contextmanager
def paused(*processes):
    try:
        for process in processes:
            process.signal(signal.SIGSTOP)
        yield
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.signal(signal.SIGCONT)


class Faults:
    """`steady` is a session of another tenant, whose commands must work throughout an outage.

    `every_gateway_serves` says whether each gateway that counts as ready has just served that session.
    """

    def __init__(self, random, tenant, steady, store, every_gateway_serves):
        self.every_gateway_serves = every_gateway_serves
        self.random, self.tenant, self.steady, self.store = random, tenant, steady, store

    def round(self):
        faults = [
            self.kill_the_leader,
            self.kill_a_gateway,
            self.kill_a_proxy,
            self.pause_the_leader_past_its_lease,
            self.pause_every_operator,
            self.delete_a_pod,
            self.lose_a_pod,
            self.stop_the_api_server,
            self.stop_the_store,
        ]
        self.random.shuffle(faults)
        return faults

    def commands_work_for(self, seconds):
        def command_works():
            assert persist(self.steady.Exec, within=5, argv=["echo", "up"]).stdout == b"up\n"

        throughout(seconds, command_works, every=0.25)

    def pick(self, pods):
        # One draw whatever the number of pods, so that a seed always gives the same faults.
        share = self.random.random()
        return lambda: (found := pods()) and found[int(share * len(found))]

    def kill(self, choose):
        pod, process = victim(choose)
        process.signal(signal.SIGKILL)
        return pod

    def kill_the_leader(self):
        self.replace(self.kill(leader))

    def kill_a_proxy(self):
        self.replace(self.kill(self.pick(lambda: parts("egress", ready=True))))

    def kill_a_gateway(self):
        """Its pod stays, since that holds the spool."""
        self.kill(self.pick(lambda: found if len(found := parts("gateway", ready=True)) > 1 else None))

    def replace(self, pod):
        """Or the kubelet would wait longer before each restart."""
        kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", namespace=SYSTEM)

    def pause_the_leader_past_its_lease(self):
        pod, process = victim(leader)
        with paused(process):
            eventually(lambda: (now := leader()) and now["metadata"]["uid"] != pod["metadata"]["uid"], every=1)
            self.commands_work_for(1)

    def pause_every_operator(self):
        with paused(*filter(None, map(Container.find, parts("operator", ready=True)))):
            self.commands_work_for(3)

    def claimed_pods(self):
        return [pod for pod in self.tenant.pods() if "thimble.dev/session" in pod["metadata"]["labels"]]

    def delete_a_pod(self):
        if pod := self.pick(self.claimed_pods)():
            kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", "--ignore-not-found")

    def lose_a_pod(self):
        if pod := self.pick(self.claimed_pods)():
            lose(pod)

    def stop_the_api_server(self):
        # A gateway that has just restarted needs the API server for its caches, and for a token that is new to it.
        eventually(self.every_gateway_serves, every=0.5)
        run(HACK, "signal", "apiserver", "STOP")
        try:
            self.commands_work_for(12)
        finally:
            run(HACK, "signal", "apiserver", "CONT")

    def stop_the_store(self):
        with self.store.stopped():
            self.commands_work_for(4)
