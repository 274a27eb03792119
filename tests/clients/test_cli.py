"""The command line, as people and scripts use it."""

import json
import os
import re
import socket

from harness import ROOT, SANDBOXES, Api, eventually, get, outcome, run, unique
from harness.values import pick

POLICY = """
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata: {name: notes}
spec:
  rules:
    - {name: look, verdict: allow, match: ["cat *"], examples: {match: [cat notes], noMatch: [cat -n notes]}}
"""


def without_settings(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("THIMBLE_")} | variables


def offline(*args, **options):
    return run("thimble", *args, env=without_settings(KUBECONFIG=os.devnull), **options)


def test_exec_exits_with_the_commands_code_or_says_why_it_has_none(new_tenant):
    tenant = new_tenant("coding")
    assert tenant.cli("open", "work").stdout.startswith("Opened work, until ")
    assert tenant.cli("open", "work").stdout.startswith("Found work, until ")

    def execute(*args, **options):
        done = tenant.cli("exec", *args, check=False, **options)
        return done.returncode, done.stdout, done.stderr

    def failure(*args, **options):
        code, stdout, stderr = execute(*args, **options)
        return code, stdout, stderr.split(": ")[1]

    assert execute("work", "--", "echo", "-n", "a  b", "$HOME") == (0, "a  b $HOME", "")
    assert execute("work", "-c", "echo out; echo err >&2; exit 7") == (7, "out\n", "err\n")
    assert execute("work", "--cwd", "/tmp", "-e", "A=b=c", "-c", "pwd; printenv A") == (0, "/tmp\nb=c\n", "")
    assert execute("work", "--stdin", "--", "cat", input="piped") == (0, "piped", "")
    assert execute("work", "--timeout", "1s", "--", "sleep", "600")[0] == 124
    assert failure("work", "--", "git", "push") == (126, "", "POLICY_DENIED")
    assert failure("work", "--", "rm", "-r", "src") == (126, "", "APPROVAL_REQUIRED")
    assert failure("unopened", "--", "true") == (125, "", "SESSION_NOT_FOUND")
    assert failure("work", "--", "true", role="auditor") == (125, "", "ROLE_REQUIRED")
    assert failure("work", "--token", "thimble_unknown", "--", "true") == (125, "", "UNAUTHENTICATED")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*silent.getsockname())
        code, _, stderr = execute("work", "--addr", address, "--", "true")
    assert (code, address in stderr) == (125, True), stderr

    assert [line.split()[:3] for line in tenant.cli("sessions").stdout.splitlines()] == [
        ["THREAD", "PHASE", "TEMPLATE"],
        ["work", "Ready", tenant.id],
    ]
    assert tenant.cli("close", "work").stdout == "Closed.\n"
    assert tenant.cli("close", "work", check=False).returncode == 1


def test_every_verb_prints_json_on_request(new_tenant):
    tenant = new_tenant("coding")

    def printed(verb, *args):
        done = tenant.cli(verb, "-o", "json", *args, check=False)
        return done.returncode, json.loads(done.stdout or done.stderr)

    _, opened = printed("open", "work", "--ttl", "1h", "--template", tenant.id, "--tenant", tenant.id)
    session = opened["session"]
    assert (opened["created"], *pick(session, "thread", "phase", "policy")) == (True, "work", "Ready", "coding")
    assert printed("sessions") == (0, {"sessions": [session], "nextPageToken": ""})
    assert printed("sessions", "work") == (0, session)

    code, result = printed("exec", "work", "-c", "echo hi; exit 3")
    assert (code, *pick(result, "exitCode", "stdout", "stdoutBytes", "timedOut")) == (3, 3, "aGkK", 3, False)
    code, denied = printed("exec", "work", "-c", "git push")
    assert (code, denied["error"]["reason"], denied["error"]["metadata"]["rule"]) == (126, "POLICY_DENIED", "push")
    code, checked = printed("exec", "work", "--check", "-c", "git push")
    assert (code, *pick(checked, "verdict", "rule")) == (0, "VERDICT_DENY", "push")
    assert printed("close", "work") == (0, {})


def test_a_kubeconfig_is_all_that_the_cli_needs():
    thread, env = unique("hello"), without_settings()
    try:
        run("thimble", "open", thread, env=env)
        assert run("thimble", "exec", thread, "--", "python", "--version", env=env).stdout.startswith("Python 3.")
    finally:
        run("thimble", "close", thread, env=env, check=False)


def test_with_a_kubeconfig_the_cli_can_act_as_another_service_account(tenant, box):
    token, account = tenant.add_service_account(), f"{SANDBOXES}/{tenant.id}"
    eventually(lambda: outcome(Api(token).ListSessions) == "OK")
    command = ("exec", box.thread, "--", "echo", "found")
    by_flag = run("thimble", "--service-account", account, *command, env=without_settings())
    by_variable = run("thimble", *command, env=without_settings(THIMBLE_SERVICE_ACCOUNT=account))
    # Here the address and the demo tenant's token are set as well.
    over_a_token = run("thimble", "--service-account", account, *command)
    assert [by_flag.stdout, by_variable.stdout, over_a_token.stdout] == ["found\n"] * 3


def test_policy_check_explains_each_part_with_no_cluster():
    lines = offline("policy", "check", "--preset", "coding", "cd src && git push").stdout.splitlines()
    assert lines[0].split()[0] == "deny"
    assert [line.split(maxsplit=2) for line in lines[-2:]] == [
        ["allow", "shell", "cd src"],
        ["deny", "push", "git push"],
    ]
    decision = json.loads(offline("policy", "check", "-o", "json", "--preset", "coding", "pip install six").stdout)
    assert pick(decision, "verdict", "rule") == ("ask", "install")


def test_policy_test_runs_the_examples_of_a_file(tmp_path):
    file = tmp_path / "policy.yaml"
    file.write_text(POLICY)
    assert re.fullmatch(r"ok +notes: version \w+, 2 examples\n", offline("policy", "test", file).stdout)
    assert offline("policy", "check", "-f", file, "cat notes").stdout.split()[0] == "allow"
    file.write_text(POLICY.replace("cat -n notes", "cat other"))
    failed = offline("policy", "test", file, check=False)
    assert failed.returncode == 1
    assert re.fullmatch(r'FAIL +notes: .*look.*"cat other"\n', failed.stdout)


def test_the_demo_shows_each_step_and_leaves_nothing_behind():
    shown = run(ROOT / "hack" / "demo").stdout
    steps = [
        r"sandboxsession\S+/(\S+) created",
        r"Python 3\.",
        r'denied by the rule "push"',
        r"203\.0\.113\.10:\d+ answers",
        r"203\.0\.113\.12:\d+ does not answer",
        r"SESSION_EXPIRED",
        r"hack/cluster env",
    ]
    found = re.search(".*".join(steps), shown, re.DOTALL)
    assert found, shown
    assert get("sandboxsession", found[1]) is None
    assert get("pods,networkpolicies", selector=f"thimble.dev/session={found[1]}") == []
