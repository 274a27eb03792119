"""No one tenant, object or slow client can stop the service for others."""

import json
from collections import Counter

import pytest

from harness import SYSTEM, Api, eventually, get, kubectl, outcome, refusal, run, unique
from harness.files import read
from harness.objects import condition
from harness.parts import Container, await_parts, containers, flat_memory, kill_gateway
from harness.tenant import resource
from harness.trail import records


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def deep_policy(depth):
    parameters = {"type": "object", "properties": {"a": nested(depth)}}
    return {"tools": [{"name": "deep", "description": "Deep.", "argv": ["true"], "parameters": parameters}]}


@pytest.mark.alone
def test_an_object_that_is_nested_too_deeply_spoils_only_itself(new_tenant, tenant, box):
    victim = new_tenant({"default": "allow"})
    spoiled = victim.open()
    template, almost = unique("deep"), unique("deep")
    objects = [
        resource("CommandPolicy", victim.id, deep_policy(200)),
        resource("CommandPolicy", almost, deep_policy(110)),
        resource("SandboxTemplate", template, {"image": "i", "podTemplate": {"spec": {"affinity": nested(200)}}}),
    ]
    victim.apply(*objects)
    for kind, name in (("commandpolicy", victim.id), ("sandboxtemplate", template)):
        eventually(lambda kind=kind, name=name: "nested" in condition(get(kind, name))["message"], within=20, every=0.5)
    assert "nested" in refusal(spoiled.Exec, command="true").message
    assert f"CommandPolicy {victim.id}: it is nested" in run("thimble", "doctor", check=False).stdout

    kill_gateway(Container.gateway())
    kubectl("delete", "pods", "-l", "app.kubernetes.io/component in (operator,egress)", namespace=SYSTEM)
    await_parts()
    eventually(lambda: outcome(box.GetSession, deadline=2) == "OK")
    assert [each.sh("echo fine") for each in (box, tenant.open())] == ["fine\n"] * 2
    victim.set_policy({"default": "allow"})
    eventually(lambda: outcome(spoiled.Exec, command="true") == "OK")


@pytest.mark.alone
def test_downloads_that_are_never_read_cost_a_bounded_share_of_memory(new_tenant, box):
    box.sh("head -c 20000000 /dev/urandom > big")
    hoarders = [new_tenant({"extends": "open", "limits": {"concurrency": 256}}) for _ in range(5)]
    threads = [hoarder.open() for hoarder in hoarders]
    for thread in threads:
        thread.sh("head -c 50000000 /dev/urandom > big")
    before = containers()
    with flat_memory(Container.gateway(), 1400):
        unread = []
        for _ in range(10):
            for hoarder, thread in zip(hoarders, threads, strict=True):
                # Or the client would read ahead by megabytes, and hold the memory itself.
                api = Api(hoarder.keys["agent"], options=[("grpc.http2.bdp_probe", 0)])
                unread += [api.Download(thread=thread.thread, path="big") for _ in range(25)]
            assert len(read(box, "big")) == 20_000_000
        eventually(lambda: "TOO_MANY_AT_ONCE" in [outcome(thread.Stat, path="big") for thread in threads])
        assert len(read(box, "big")) == 20_000_000
    assert containers() == before
    for download in unread:
        download.cancel()
    eventually(lambda: [outcome(thread.Stat, path="big") for thread in threads] == ["OK"] * 5)


def test_watches_have_a_cap_of_their_own(tenant, box):
    watches = [tenant.auditor.FollowRecords() for _ in range(64)] + [
        tenant.approver.WatchApprovals() for _ in range(80)
    ]
    eventually(lambda: sum(watch.done() for watch in watches) == 16, within=20)
    assert Counter(watch.code().name for watch in watches if watch.done()) == {"RESOURCE_EXHAUSTED": 16}
    assert box.sh("echo unaffected") == "unaffected\n"
    for watch in watches:
        watch.cancel()
    eventually(lambda: outcome(tenant.auditor.ListRecords) == "OK")


def test_every_follower_of_a_tenant_gets_each_record(tenant, box):
    records(tenant, at_least=1)
    followers = [tenant.auditor.FollowRecords(kinds=["command"], since={"seconds": 1}, deadline=60) for _ in range(100)]
    for command in ("echo one", "echo two"):
        box.sh(command)
        assert {json.loads(next(follower).json)["command"] for follower in followers} == {command}
