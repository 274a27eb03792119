"""The audit trail: what it holds, who may read it, and what shows when it is tampered with."""

import json
import re
import secrets
import subprocess
from datetime import UTC, datetime

import grpc
import pytest

from harness import Api, eventually, refused, trail, unique
from harness.parts import Container, kill_gateway, logs
from harness.trail import records
from harness.values import pick, sha256

POLICY = {
    "extends": "open",
    "rules": [
        {"name": "no-push", "verdict": "deny", "match": ["git push ..."], "reason": "Do not push."},
        {"name": "deploy", "verdict": "ask", "match": ["deploy ..."]},
        {"name": "printing", "verdict": "allow", "match": ["printf ..."]},
    ],
    "tools": [{"name": "greet", "argv": ["echo", "hello"], "verdict": "allow"}],
}


@pytest.fixture
def tenant(new_tenant):
    return new_tenant(POLICY)


def approve(box, tenant, command, **decision):
    with refused("APPROVAL_REQUIRED") as refusal:
        box.Exec(command=command)
    return tenant.approver.DecideApproval(id=refusal.metadata["approval"], approve=True, **decision)


def commands(tenant, **filters):
    return [record["command"] for record in records(tenant, "command", **filters)]


@pytest.mark.alone
def test_the_trail_matches_what_an_agent_did_across_a_killed_gateway(tenant):
    box, gateway, did = tenant.open(), Container.gateway(), []

    def work(steps):
        for step in steps:
            result = box.Exec(command=f"echo {step} >>done; exit {step % 3}", options={"intent": str(step)})
            did.append((str(step), "allow", result.exit_code))
            with refused("POLICY_DENIED"):
                box.Exec(command=f"echo denied >>done; git push origin {step}", options={"intent": f"push {step}"})
            did.append((f"push {step}", "deny", None))

    work(range(15))
    # This one is under way at the kill, which comes before the spool's last records can have been shipped.
    cut = {"command": "echo cut >>done; echo; until [ -e go ]; do sleep 0.1; done", "request_id": "cut"}
    events = box.ExecStream(**cut, options={"intent": "cut"})
    next(event for event in events if event.stdout.data)
    kill_gateway(gateway)
    with pytest.raises(grpc.RpcError):
        list(events)
    eventually(tenant._is_known)
    box.Write(path="go")
    assert box.Exec(**cut, options={"intent": "retry"}).exit_code == 0
    did += [("cut", "allow", 0), ("retry", "allow", 0)]
    work(range(15, 20))

    exits = {result["call"]: result.get("exitCode") for result in records(tenant, "result")}
    assert [(r["intent"], r["verdict"], exits.get(r["call"])) for r in records(tenant, "command")] == did
    ran = [intent for intent, verdict, _ in did if verdict == "allow" and intent != "retry"]
    assert box.sh("cat done").split() == ran
    assert tenant.auditor.VerifyRecords().problems == []


def test_every_kind_of_act_has_a_record_that_outlives_the_session(tenant):
    box, trace = tenant.open(), secrets.token_hex(16)
    helper = Api(box.IssueToken(agent="helper").token)
    result = helper.Exec(
        command="printf   'out'  >new;printf said",
        env={"MODE": "fast"},
        options={"intent": "Make a file."},
        request_id="first",
        timeout_seconds=30,
        report_changes=True,
        headers=[("traceparent", f"00-{trace}-{'1' * 16}-01")],
    )
    box.Write(path="note", content=b"12345")
    box.CallTool(name="greet")
    approval = approve(box, tenant, "deploy prod", edited_command="echo staged", on_behalf_of="on-call")
    box.sh("deploy prod")
    pod = tenant.pod_of(box.session.name)["metadata"]["name"]
    box.CloseSession()

    def lifecycle():
        events = [record["event"] for record in records(tenant, "lifecycle")]
        assert {"opened", "ready", "token", "closed"} <= set(events)
        return events

    eventually(lifecycle, every=0.5)
    decision, ending = records(tenant, agent="helper")
    assert [path.removeprefix("/workspace/") for path in ending.pop("changedFiles")] == ["new"]
    common = {
        "tenant": tenant.id,
        "thread": box.thread,
        "session": box.session.name,
        "pod": pod,
        "agent": "helper",
        "intent": "Make a file.",
        "call": result.process_id,
        "requestId": "first",
        "traceId": trace,
    }
    varying = {"time", "caller", "writer", "seq", "previous", "previousDay", "signature", "cpuSeconds"}
    assert {field: value for field, value in decision.items() if field not in varying} == common | {
        "kind": "command",
        "command": "printf out > new; printf said",
        "cwd": "/workspace",
        "envNames": ["MODE"],
        "timeoutSeconds": 30,
        "policy": tenant.id,
        "policyVersion": result.policy_version,
        "rule": "printing",
        "verdict": "allow",
    }
    assert {field: value for field, value in ending.items() if field not in varying} == common | {
        "kind": "result",
        "command": "printf out > new; printf said",
        "changesComplete": True,
        "exitCode": 0,
        "durationSeconds": pytest.approx(result.duration_seconds),
        "peakMemoryBytes": result.peak_memory_bytes,
        "stdoutBytes": 4,
        "stdoutSha256": sha256(b"said"),
        "stderrSha256": sha256(b""),
    }
    assert "agent" in decision["caller"]
    assert [pick(r, "command", "verdict") for r in records(tenant, "file")] == [("write /workspace/note", "allow")]
    assert [pick(r, "tool", "command") for r in records(tenant, "tool")] == [("greet", "echo hello")]
    decided = (approval.id, approval.decided_by, "echo staged")
    assert [pick(r, "event", "approval", "approver", "editedCommand") for r in records(tenant, "approval")] == [
        ("requested", approval.id, None, None),
        ("approved", *decided),
    ]
    assert pick(records(tenant, "command")[-1], "approval", "approver", "editedCommand") == decided


def test_verify_names_each_record_that_was_changed_removed_or_reordered(tenant, box):
    def segment_with_two_commands():
        for _ in range(3):
            box.sh("printf honest")
        records(tenant)
        segments = trail.stored(tenant).glob("days/*/*/*.jsonl")
        return next((path for path in segments if path.read_text().count("honest") >= 2), None)

    segment = eventually(segment_with_two_commands)
    lines = segment.read_text().splitlines(keepends=True)
    at = next(index for index, line in enumerate(lines) if "honest" in line)
    before, (one, two), after = lines[:at], lines[at : at + 2], lines[at + 2 :]
    seq, writer = pick(json.loads(one), "seq", "writer")
    box.CloseSession()
    eventually(lambda: "closed" in [record.get("event") for record in records(tenant)], every=0.5)

    def problems_with(path, text):
        original = path.read_text()
        try:
            path.write_text("".join(text or []))
            if text is None:
                path.unlink()
            done = tenant.cli("audit", "verify", role="auditor", check=False)
        finally:
            path.write_text(original)
        problems = [re.sub(r" \(line .*\)", "", line) for line in done.stdout.splitlines()[:-1]]
        assert done.returncode == int(bool(problems)), done
        return problems

    record = f"Record {seq} of writer {writer}"
    assert problems_with(segment, lines) == []
    assert problems_with(segment, [*before, one.replace("honest", "forged"), two, *after]) == [f"{record} was changed."]
    assert problems_with(segment, [*before, two, *after]) == [f"{record} was removed."]
    assert problems_with(segment, [*before, two, one, *after]) == [f"{record} was reordered."]
    assert problems_with(segment, [*before, one, one, two, *after]) == [f"{record} is there twice."]
    first, last = (json.loads(line)["seq"] for line in (lines[0], lines[-1]))
    assert problems_with(segment, None) == [f"Records {first} to {last} of writer {writer} were removed."]

    def last_seq(path):
        return json.loads(path.read_text().splitlines()[-1])["seq"]

    end = max(segment.parent.iterdir(), key=last_seq)
    cut_short = end.read_text().splitlines(keepends=True)[:-1]
    assert problems_with(end, cut_short) == [f"Record {last_seq(end)} of writer {writer} was removed."]
    head = trail.stored(tenant) / "heads" / f"{writer}.json"
    assert problems_with(head, None) == [
        f"The head of writer {writer} was removed, so its last records may have been too."
    ]
    assert problems_with(head, head.read_text().replace('"seq":', '"seq":1'))[0].endswith(f"{head.name} was changed.")


def test_only_the_tenants_own_auditor_reads_and_failures_to_get_in_are_recorded(tenant, box, new_tenant):
    box.sh("printf private")
    stranger, trace, wrong_key = new_tenant(), secrets.token_hex(16), unique("wrong-key")
    assert records(stranger, thread=box.thread) == []
    with refused("NOT_FOUND"):
        stranger.auditor.GetReport(thread=box.thread)
    for call in (stranger.auditor.ListRecords, stranger.auditor.VerifyRecords):
        with refused("NOT_FOUND"):
            call(tenant=tenant.id)
    with refused("NOT_FOUND"):
        next(stranger.auditor.FollowRecords(tenant=tenant.id))

    with refused("ROLE_REQUIRED"):
        tenant.agent.ListRecords()
    assert [record["error"] for record in records(tenant, "authentication")] == ["ROLE_REQUIRED"]
    with refused("UNAUTHENTICATED"):
        Api(wrong_key).ListSessions(headers=[("traceparent", f"00-{trace}-{'1' * 16}-01")])
    line = eventually(lambda: next((line for line in logs("gateway").splitlines() if trace in line), None), every=1)
    assert pick(json.loads(line), "kind", "tenant", "error") == ("authentication", "_", "UNAUTHENTICATED")
    assert wrong_key not in line


def test_newlines_and_escape_codes_stay_one_plain_record_everywhere(tenant, box):
    nasty = '\n{"kind":"command","verdict":"allow"}\r\x1b[2J\x9b\u2028\u202e'
    box.Exec(argv=["printf", nasty], options={"intent": nasty})
    (record,) = records(tenant, "command")
    assert record["intent"] == nasty

    def printed():
        lines = [line for line in logs("gateway").split("\n") if tenant.id in line and '"kind":"command"' in line]
        return "\n".join(lines)

    stdout = eventually(printed, every=1)
    assert json.loads(stdout).items() <= record.items()
    text, as_json = (
        tenant.cli("audit", "list", "--verdict", "allow", "-o", form, role="auditor").stdout.removesuffix("\n")
        for form in ("text", "json")
    )
    assert json.loads(as_json) == record
    assert [line.isprintable() for line in (stdout, text, as_json)] == [True] * 3
    report = tenant.cli("audit", "report", box.thread, role="auditor").stdout
    assert report.replace("\n", "").isprintable()
    assert len([line for line in report.split("\n") if "verdict" in line]) == 1


def test_env_values_contents_and_token_shapes_stay_out_of_records(tenant):
    token = "ghp_" + "hush" * 9
    box = tenant.open(env={"OF_SESSION": "hush"})
    box.sh("cat; echo $OF_SESSION $OF_CALL", env={"OF_CALL": "hush"}, stdin=b"hush")
    box.Write(path="file", content=b"hush")
    box.Edit(path="file", old_text=b"hush", new_text=b"hush hush")
    box.Read(path="file")
    box.sh(f"echo {token} https://me:hush@example.com", options={"intent": f"Use {token}."})
    box.sh("DB_PASSWORD=hush true -H 'Authorization: Bearer hush'")
    with refused("POLICY_DENIED"):
        box.Exec(command="git push https://me:hush@example.com/repo")
    approve(box, tenant, f"deploy {token}", edited_command=f"echo {token}")
    assert "hush" not in json.dumps(records(tenant))
    assert commands(tenant)[1] == "echo [redacted] https://me:[redacted]@example.com"


def test_records_are_filtered_paged_and_followed(tenant):
    one, two = tenant.open(), tenant.open()
    one.sh("printf 1")
    two.sh("printf 2")
    middle = datetime.now(UTC)
    Api(one.IssueToken(agent="helper").token).Exec(command="printf 3")
    with refused("POLICY_DENIED"):
        two.Exec(command="git push")
    assert commands(tenant) == ["printf 1", "printf 2", "printf 3", "git push"]
    assert commands(tenant, thread=one.thread) == ["printf 1", "printf 3"]
    assert commands(tenant, agent="helper") == ["printf 3"]
    assert commands(tenant, verdict="deny") == ["git push"]
    assert commands(tenant, until=middle) == ["printf 1", "printf 2"]
    assert commands(tenant, since=middle, thread=two.thread) == ["git push"]
    with refused("INVALID_ARGUMENT"):
        tenant.auditor.ListRecords(verdict="maybe")

    first = tenant.auditor.ListRecords(verdict="allow", page_size=2)
    second = tenant.auditor.ListRecords(verdict="allow", page_size=2, page_token=first.next_page_token)
    assert [[record.summary for record in page.records] for page in (first, second)] == [
        ["printf 1", "printf 2"],
        ["printf 3"],
    ]
    assert second.next_page_token == ""

    flags = ("--thread", one.thread, "--verdict", "allow", "--since", middle.isoformat(), "-o", "json")
    with tenant.spawn("audit", "list", "--follow", *flags, role="auditor", stdout=subprocess.PIPE) as follower:
        assert json.loads(follower.stdout.readline())["command"] == "printf 3"
        two.sh("printf 4")
        one.sh("printf 5")
        assert json.loads(follower.stdout.readline())["command"] == "printf 5"


def test_the_report_gives_the_evidence_of_one_task(tenant, box):
    box.Exec(command="test -e fix", options={"intent": "Run the tests."})
    box.Write(path="fix")
    box.Exec(command="test -e fix", options={"intent": "Run them again."})
    box.Exec(command="lint")
    box.Exec(command="sleep 60", timeout_seconds=0.1)
    with refused("POLICY_DENIED"):
        box.Exec(command="git push")
    approver = approve(box, tenant, "deploy prod", edited_command="true").decided_by
    box.sh("deploy prod")

    report = json.loads(tenant.cli("audit", "report", box.thread, "-o", "json", role="auditor").stdout)
    assert [pick(command, "command", "intent", "failure") for command in report["commands"]] == [
        ("test -e fix", "Run the tests.", "exit code"),
        ("test -e fix", "Run them again.", None),
        ("lint", "", "not found"),
        ("sleep 60", "", "timeout"),
        ("true", "", None),
    ]
    assert [command["exitCode"] for command in report.pop("commands")][:3] == [1, 0, 127]
    assert report == {
        "thread": box.thread,
        "commandCount": 5,
        "failuresByKind": {"exit code": 1, "not found": 1, "timeout": 1},
        "stillFailing": ["lint", "sleep 60"],
        "retries": 1,
        "denials": ["git push (no-push)"],
        "approvals": [
            f"requested ({tenant.id}/deploy): deploy prod",
            f"approved {approver} ({tenant.id}/deploy): true",
        ],
        "blockedHosts": [],
        "filesChanged": ["/workspace/fix"],
        "unrecordedChanges": 0,
        "leftOut": 0,
    }
    text = tenant.cli("audit", "report", box.thread, role="auditor").stdout
    assert "Still failing at the end:\n  lint\n  sleep 60\n" in text


def test_a_report_does_not_claim_that_nothing_changed_and_a_listing_names_each_results_command(tenant, box):
    def audit(*args):
        return tenant.cli("audit", *args, role="auditor").stdout

    box.sh("true", report_changes=True)
    assert audit("report", box.thread).endswith("Files changed: none\n")
    box.sh("touch unseen")
    assert audit("report", box.thread).endswith("Files changed:\n  /workspace/unseen\n")

    lines = [line.split(maxsplit=3)[2:] for line in audit("list", "--kind", "result").splitlines()]
    assert lines == [["result", "exit 0 true"], ["result", "exit 0 touch unseen"]]
    assert len(audit("list", "--kind", "command,result").splitlines()) == 4
    box.StartProcess(command="sleep 600")
    assert "\n  (not recorded in full for 1 of the calls" in audit("report", box.thread)
    assert "kinds:" in tenant.cli("audit", "list", "--kind", "results", role="auditor", check=False).stderr
