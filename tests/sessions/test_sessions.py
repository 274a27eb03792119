"""From a manifest or an OpenSession call to a command in a pod."""

import base64
import json
import os
import time

import pytest

from harness import BUSYBOX, SYSTEM, eventually, get, kubectl, outcome, refusal, refused, run, unique
from harness.objects import await_ready, await_reason, condition
from harness.tenant import NEVER_PULL
from harness.trail import records
from harness.values import pick
from harness.watching import seconds


def grpcurl(*args, token=None, **options):
    header = ("-H", f"authorization: Bearer {token}") if token else ()
    *flags, target = args
    address = os.environ["THIMBLE_ADDR"]
    return run("grpcurl", "-cacert", os.environ["THIMBLE_CA_FILE"], *header, *flags, address, target, **options)


def events_of(session):
    found = kubectl("get", "events", f"--field-selector=involvedObject.uid={session['metadata']['uid']}", "-o", "json")
    return {pick(event, "type", "reason", "message") for event in json.loads(found.stdout)["items"]}


def test_applied_and_opened_sessions_run_commands_from_the_cli_and_grpcurl(tenant):
    def call(method, **request):
        return json.loads(grpcurl("-d", json.dumps(request), f"thimble.v1.{method}", token=tenant.keys["agent"]).stdout)

    applied = tenant.apply_session()
    assert call("SessionService/OpenSession", thread="opened")["created"]
    session = await_ready(applied)

    for thread in (applied, "opened"):
        assert tenant.cli("exec", thread, "-c", f"ls; echo {thread} | tee name").stdout == f"{thread}\n"
        reply = call("ExecService/Exec", thread=thread, argv=["cat", "name"])
        assert base64.b64decode(reply["stdout"]).decode() == f"{thread}\n"

    found = tenant.agent.OpenSession(thread=applied)
    assert (found.created, found.session.name) == (False, applied)
    pod = tenant.pod_of(applied)["metadata"]["name"]
    expected = ("Ready", pod, 1, found.session.incarnation)
    assert pick(session["status"], "phase", "podName", "observedGeneration", "incarnation") == expected
    assert seconds(session["status"]["expiresAt"]) - seconds(session["metadata"]["creationTimestamp"]) == 24 * 3600
    header, row = (line.split() for line in kubectl("get", "sbx", applied).stdout.splitlines())
    assert header == ["NAME", "TENANT", "THREAD", "PHASE", "REASON", "EXPIRES", "AGE"]
    assert row[:-1] == [applied, tenant.id, applied, "Ready", "Ready", session["status"]["expiresAt"]]
    eventually(lambda: ("Normal", "Ready", f"Commands can run in pod {pod}.") in events_of(session), every=0.5)


def test_health_and_reflection_need_no_credential():
    assert json.loads(grpcurl("grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    services = ("Approval", "Audit", "Exec", "File", "Session", "Snapshot", "Tenant")
    assert grpcurl("list").stdout.split() == ["grpc.health.v1.Health", *(f"thimble.v1.{s}Service" for s in services)]


def test_a_session_is_opened_once_listed_and_closed(tenant):
    api = tenant.agent
    assert outcome(api.Exec, thread="a", command="true") == "SESSION_NOT_FOUND"
    settings = {"ttl": "1h", "env": {"CI": "true"}}
    first, again = (api.OpenSession(thread="a", **settings) for _ in range(2))
    assert (first.created, again.created, again.session) == (True, False, first.session)
    assert api.GetSession(thread="a") == first.session
    assert first.session.expires_at.seconds - first.session.created_at.seconds == 3600

    conflicts = {
        "template": "another",
        "ttl": "2h",
        "idle_timeout": "1m",
        "resources": {"memory": "64Mi"},
        "env": {"CI": "false"},
        "egress": {"rules": [{"cidrs": ["203.0.113.0/24"]}]},
        "restrict": ["readonly"],
    }
    for field, value in conflicts.items():
        conflict = refusal(api.OpenSession, thread="a", **{field: value})
        assert (conflict.reason, conflict.message.split(":")[0]) == ("SESSION_CONFLICT", field)

    assert outcome(api.OpenSession, thread="a", ttl="30m") == "SESSION_CONFLICT"
    api.UpdateSession(thread="a", ttl="2h")
    assert [outcome(api.OpenSession, thread="a", ttl=ttl) for ttl in ("60m", "2h")] == ["OK", "OK"]

    api.OpenSession(thread="b")
    page = api.ListSessions(page_size=1)
    last = api.ListSessions(page_size=1, page_token=page.next_page_token)
    assert (sorted(s.thread for s in (*page.sessions, *last.sessions)), last.next_page_token) == (["a", "b"], "")

    api.CloseSession(thread="a")
    assert [session.thread for session in api.ListSessions().sessions] == ["b"]
    assert outcome(api.Exec, thread="a", command="true") == "SESSION_NOT_FOUND"
    eventually(lambda: not get("pods", selector=f"thimble.dev/session={first.session.name}"), every=0.5)


@pytest.mark.parametrize("image", ["debian", "busybox"])
def test_commands_run_stream_and_time_out_in_an_unmodified_image(new_tenant, image):
    box = new_tenant(template={"image": BUSYBOX} if image == "busybox" else {}).open()
    result = box.Exec(command="pwd; cat; echo oops >&2; exit 3", stdin=b"\xff\x00in")
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"/workspace\n\xff\x00in", b"oops\n")
    assert box.Exec(argv=["echo", "a  b", "$HOME;"]).stdout == b"a  b $HOME;\n"

    events = box.ExecStream(command="echo early; until test -e go; do sleep 0.1; done; echo late >&2")
    assert (next(events).WhichOneof("event"), next(events).stdout.data) == ("started", b"early\n")
    box.sh("touch go")
    late, end = events
    assert (late.stderr.data, end.WhichOneof("event"), end.result.exit_code) == (b"late\n", "result", 0)

    assert box.Exec(argv=["sleep", "600"], timeout_seconds=0.3).timed_out
    *_, end = box.ExecStream(argv=["sleep", "600"], timeout_seconds=0.3)
    assert end.result.timed_out


def test_a_session_that_cannot_start_says_why_in_its_status_its_events_and_the_error(new_tenant):
    tenant = new_tenant(template={"egressOnRequest": [{"cidrs": ["203.0.113.0/28"]}]}, quota={"sessions": 0})
    outside = [{"cidrs": ["203.0.113.0/24"]}]
    cases = [
        ({}, "Pending", "QuotaExceeded", "QUOTA_EXCEEDED", "sessions: 0"),
        ({"template": "absent"}, "Failed", "TemplateNotFound", "TEMPLATE_NOT_FOUND", "absent"),
        ({"template": "default"}, "Failed", "TemplateNotFound", "TEMPLATE_NOT_FOUND", "default"),
        ({"egress": outside}, "Failed", "NotGranted", "NOT_GRANTED", "203.0.113.0/24"),
        ({"resources": {"cpu": "2"}}, "Failed", "NotGranted", "NOT_GRANTED", "resources.cpu"),
        ({"ttl": "31d"}, "Failed", "NotGranted", "NOT_GRANTED", "ttl"),
    ]
    for spec, phase, cause, reason, named in cases:
        session = await_reason(tenant.apply_session(**spec), cause)
        ready = condition(session)
        assert (session["status"]["phase"], ready["status"]) == (phase, "False")
        assert named in ready["message"]
        assert seconds(ready["lastTransitionTime"]) - seconds(session["metadata"]["creationTimestamp"]) <= 5
        fields = {"egress": {"rules": outside}} if "egress" in spec else spec
        error = refusal(tenant.agent.OpenSession, thread="opened", **fields)
        assert (error.reason, error.message) == (reason, ready["message"])
    eventually(lambda: events_of(session) == {("Warning", "NotGranted", ready["message"])}, every=0.5)
    assert outcome(tenant.agent.GetSession, thread="opened") == "SESSION_NOT_FOUND"
    assert tenant.pods() == []


def test_a_session_of_an_unknown_tenant_says_so(tenant):
    nobody = unique("nobody")
    session = await_reason(tenant.apply_session(tenant=nobody), "TenantNotFound")
    assert (session["status"]["phase"], nobody in condition(session)["message"]) == ("Failed", True)


def test_an_image_that_cannot_be_pulled_is_named_within_seconds(new_tenant):
    image = "testbed.local/absent:1"
    tenant = new_tenant(template={"image": image, **NEVER_PULL})
    name = tenant.apply_session()
    began = time.monotonic()
    with refused("SESSION_FAILED") as error:
        tenant.open()
    assert time.monotonic() - began < 20
    assert (error.metadata, image in error.message) == ({"cause": "ImageUnavailable"}, True)
    session = await_reason(name, "ImageUnavailable")
    assert (session["status"]["phase"], image in condition(session)["message"]) == ("Failed", True)


def test_a_second_session_for_a_thread_waits_for_the_first_to_end(tenant, box):
    box.sh("touch first")
    second = tenant.apply_session(thread=box.thread)
    assert box.session.name in condition(await_reason(second, "ThreadInUse"))["message"]
    assert (box.sh("ls"), len(tenant.pods())) == ("first\n", 1)
    box.CloseSession()
    await_ready(second)
    assert (box.GetSession().name, box.sh("ls")) == (second, "")


def test_decisions_and_results_are_json_lines_in_the_log_and_count_in_the_metrics(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open()
    result = box.Exec(command="ls /absent")
    assert outcome(box.Exec, command="git push") == "POLICY_DENIED"
    decisions = [
        pick(record, "command", "verdict", "rule", "caller") for record in records(tenant, "command", at_least=2)
    ]
    assert decisions == [("ls /absent", "allow", "read", "key:agent"), ("git push", "deny", "push", "key:agent")]
    assert [pick(record, "call", "exitCode") for record in records(tenant, "result", at_least=1)] == [
        (result.process_id, 2)
    ]

    gateways = get("pods", selector="app.kubernetes.io/component=gateway", namespace=SYSTEM)
    logs = "".join(kubectl("logs", pod["metadata"]["name"], namespace=SYSTEM).stdout for pod in gateways)
    lines = [json.loads(line) for line in logs.splitlines()]
    assert sum(tenant.id in str(line) and "git push" in str(line) for line in lines) == 1
    address = gateways[0]["status"]["podIP"]
    metrics = run("curl", "-fsS", "--noproxy", "*", f"http://{address}:9090/metrics").stdout
    assert "\nthimble_decisions_total{" in metrics
    assert box.thread not in metrics
