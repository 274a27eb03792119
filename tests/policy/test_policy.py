"""Policies in force on live sessions."""

import json
import time

import yaml

from harness import BUSYBOX, eventually, get, kubectl, outcome, refusal, unique
from harness.objects import await_reason, condition
from harness.tenant import resource
from thimble.v1.exec_pb2 import VERDICT_ALLOW, VERDICT_ASK, VERDICT_DENY

LOOK = {"name": "look", "verdict": "allow", "match": ["ls ...", "echo ...", "cat ...", "cd *"]}
MAKE = {"name": "make", "verdict": "allow", "match": ["touch ..."]}
SECRET = {
    "name": "secret",
    "verdict": "deny",
    "match": ["touch secret"],
    "reason": "That name is reserved.",
    "alternative": "Choose another.",
}
POLICY = {"shell": "analyze", "rules": [LOOK, MAKE, SECRET]}
POLL_EVERY = 0.05


def test_a_denied_command_never_reaches_the_pod_and_the_error_names_the_rule_or_the_default(new_tenant):
    tenant = new_tenant(POLICY)
    box = tenant.open()
    version = await_reason(tenant.id, "Ready", "commandpolicy")["status"]["version"]

    def interact(**request):
        return tenant.agent.Interact([{"start": {"thread": box.thread, **request}}])

    requests = [
        {"argv": ["touch", "secret"]},
        {"argv": ["sh", "-c", "touch first; touch secret"]},
        {"command": "touch first && /usr/bin/touch secret"},
        {"command": "echo $(env touch secret) >first"},
    ]
    for call in (box.Exec, box.ExecStream, box.StartProcess, interact):
        for request in requests:
            error = refusal(call, **request)
            assert (error.code, error.reason) == ("PERMISSION_DENIED", "POLICY_DENIED")
            expected = {"policy": tenant.id, "rule": "secret", "policy_version": version}
            assert error.metadata == expected | {"alternative": "Choose another."}
            assert f'the rule "secret" of the policy "{tenant.id}". That name is reserved.' in error.message
    for request in ({"command": "mkdir new"}, {"command": "touch first", "env": {"LD_PRELOAD": "/tmp/a.so"}}):
        error = refusal(box.Exec, **request)
        assert (error.reason, error.metadata["rule"]) == ("POLICY_DENIED", "")
        assert f'the default of the policy "{tenant.id}"' in error.message

    assert list(box.ListProcesses().processes) == []
    result = box.Exec(command="ls")
    assert (result.stdout, result.rule, result.policy_version) == (b"", "look", version)


def test_a_policy_that_forbids_the_shell_takes_one_plain_command(new_tenant):
    box = new_tenant({"rules": [LOOK]}).open()
    assert box.sh("echo 'a; b' \"c | d\"") == "a; b c | d\n"
    for command in ("echo a; echo b", "echo a | cat", "echo a >file", "echo $HOME", "ls *"):
        error = refusal(box.Exec, command=command)
        assert (error.reason, "one plain command" in error.message) == ("POLICY_DENIED", True), command


def test_check_says_what_would_be_decided_and_does_nothing(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open()
    checked = box.Check(command="touch new && pip install six | tail -1; git push")
    assert (checked.verdict, checked.policy, checked.rule) == (VERDICT_DENY, "coding", "push")
    assert checked.policy_version == get("commandpolicy", "coding")["status"]["version"]
    assert [(part.text, part.verdict, part.rule) for part in checked.parts] == [
        ("touch new", VERDICT_ALLOW, "edit"),
        ("pip install six", VERDICT_ASK, "install"),
        ("tail -1", VERDICT_ALLOW, "read"),
        ("git push", VERDICT_DENY, "push"),
    ]
    assert checked.reason == refusal(box.Exec, command="git push").message
    assert [box.Check(argv=argv).verdict for argv in (["touch", "a"], ["rm", "a"])] == [VERDICT_ALLOW, VERDICT_ASK]
    assert (box.sh("ls"), list(tenant.approver.ListApprovals(all=True).approvals)) == ("", [])


def test_coding_runs_everyday_shell_unasked_and_no_startup_file(new_tenant):
    box = new_tenant("coding").open()
    box.sh("mkdir t && cat >t/test_a.py <<'END'\ndef test_a(): assert '$HOME' == '$' 'HOME'\nEND")
    assert box.sh("cd t && python -m pytest -q 2>&1 | tail -1").startswith("1 passed")
    assert box.sh('for n in 1 2; do echo "$n-$(basename /a/b)"; done') == "1-b\n2-b\n"
    for name in (".bashrc", ".bash_profile", ".profile"):
        box.sh(f"echo 'echo startup' >~/{name}")
    assert [box.sh(command) for command in ("echo a; echo b", "bash -lc 'echo a; echo b'")] == ["a\nb\n"] * 2


def test_an_image_without_bash_runs_plain_shell_and_refuses_what_needs_bash(new_tenant):
    box = new_tenant("coding", {"image": BUSYBOX}).open()
    assert box.sh("echo a | cat && echo b") == "a\nb\n"
    error = refusal(box.Exec, command="touch ran; cat <(echo a)")
    assert (error.reason, "bash" in error.message, box.sh("ls")) == ("NO_SHELL", True, "")


def test_an_override_changes_the_verdict_of_one_rule_of_a_preset(new_tenant):
    box = new_tenant({"extends": "coding", "overrides": {"install": "allow"}}).open()
    verdicts = [box.Check(command=command).verdict for command in ("pip install six", "rm -r src", "git push")]
    assert verdicts == [VERDICT_ALLOW, VERDICT_ASK, VERDICT_DENY]


def test_an_edit_takes_effect_on_a_live_session_within_a_second(new_tenant):
    tenant = new_tenant(POLICY)
    box = tenant.open()
    for rules, expected in (([LOOK], "POLICY_DENIED"), ([LOOK, MAKE], "OK")):
        tenant.set_policy(POLICY | {"rules": rules})
        deadline = time.monotonic() + 1
        # Only a call that was sent late and still got the old verdict fails the test; a slow answer does not.
        # `eventually` would forgive one such call.
        while (sent := time.monotonic()) and outcome(box.Exec, command="touch a") != expected:
            assert sent < deadline
            time.sleep(POLL_EVERY)


def test_the_status_shows_a_version_of_the_meaning_or_the_error_and_a_broken_policy_denies_everything(
    new_tenant, tmp_path
):
    tenant = new_tenant(POLICY)
    box = tenant.open()

    def status(rules, reason):
        tenant.set_policy(POLICY | {"rules": rules})
        policy = await_reason(tenant.id, reason, "commandpolicy")
        return policy["status"].get("version"), condition(policy)["message"]

    version, _ = status([LOOK, MAKE, SECRET], "Ready")
    file = tmp_path / "policy.yaml"
    file.write_text(yaml.safe_dump(resource("CommandPolicy", tenant.id, POLICY)))
    assert json.loads(tenant.cli("policy", "test", file, "-o", "json").stdout)["version"] == version
    assert status([SECRET, MAKE, LOOK], "Ready") == (version, "")
    assert status([LOOK, MAKE], "Ready")[0] not in (version, None)

    for broken in (MAKE | {"match": ["touch ... now"]}, MAKE | {"examples": {"match": ["mkdir a"]}}):
        shown, message = status([LOOK, broken], "Invalid")
        assert (shown, '"make"' in message) == (None, True), message
        eventually(lambda message=message: message in refusal(box.Exec, command="ls").message)
        assert outcome(box.Exec, command="ls") == outcome(box.List, path=".") == "POLICY_DENIED"
    assert message in kubectl("get", "cmdpol", tenant.id).stdout

    kubectl("delete", "commandpolicy", tenant.id)
    eventually(lambda: f"there is no CommandPolicy {tenant.id}" in refusal(box.Exec, command="ls").message)
    tenant.set_policy(POLICY)
    eventually(lambda: outcome(box.Exec, command="ls") == "OK")


def test_restrict_tightens_a_live_session_at_once_and_never_widens_it(new_tenant):
    tenant = new_tenant("coding")
    box = tenant.open(restrict=["open"])

    def outcomes():
        commands = [outcome(box.Exec, command=command) for command in ("ls", "touch a", "git push")]
        return [*commands, outcome(box.Read, path="a"), outcome(box.Write, path="a")]

    ok, denied = "OK", "POLICY_DENIED"
    assert outcomes() == [ok, ok, denied, ok, ok]
    assert outcome(box.UpdateSession, restrict=[unique("absent")]) == "INVALID_ARGUMENT"
    assert box.UpdateSession(restrict=["readonly"]).restrict == ["open", "readonly"]
    assert outcomes() == [ok, denied, denied, ok, denied]
    assert refusal(box.Exec, command="touch a").metadata["policy"] == "readonly"

    assert box.UpdateSession(restrict=["open"]).restrict == box.OpenSession().session.restrict == ["open", "readonly"]
    box.UpdateSession(restrict=["none"])
    assert outcomes() == [denied] * 5


def test_a_sessions_own_variables_are_judged_like_a_commands(new_tenant):
    tenant = new_tenant(POLICY, {"env": {"PYTHONPATH": "/opt"}})
    box = tenant.open(env={"BASH_ENV": "/workspace/setup"})
    error = refusal(box.Exec, command="ls")
    assert (error.reason, "BASH_ENV" in error.message) == ("POLICY_DENIED", True)
    patch = json.dumps({"spec": {"env": None}})
    kubectl("patch", "sandboxsession", box.session.name, "--type=merge", "-p", patch)
    eventually(lambda: outcome(box.Exec, command="ls") == "OK")
