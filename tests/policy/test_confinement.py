"""The policy's write rules bind every program that a command starts. These tests need a kernel with Landlock."""

import json

import yaml

from harness import ROOT, eventually, refused, unique
from harness.files import download_tree, read, upload_tree
from harness.processes import exists, python

REVIEW = yaml.safe_load((ROOT / "crates/policy/tests/cases/review.policy.yaml").read_text())["spec"]
READ_ALL = {"verdict": "allow", "operations": ["read"], "paths": ["/**"]}

# Prints the ways of changing a file that worked. The policy sees none of them.
VANDAL = """
import json, os, subprocess
attempts = {
    "write": lambda: open(path, "w").write("changed"),
    "append": lambda: open(path, "a").write("changed"),
    "truncate": lambda: os.truncate(path, 0),
    "grandchild": lambda: subprocess.run(["setsid", "sh", "-c", f"echo changed > {path}"], check=True),
    "hard link": lambda: (os.link(path, "/workspace/src/alias"), open("/workspace/src/alias", "w").write("changed")),
    "link": lambda: (os.symlink(path, "/tmp/link"), open("/tmp/link", "w").write("changed")),
    "replace": lambda: (open("/workspace/src/new", "w"), os.replace("/workspace/src/new", path)),
    "delete": lambda: os.remove(path),
    "move its directory": lambda: os.rename(os.path.dirname(path), "/workspace/src/moved"),
}
worked = []
for name, attempt in attempts.items():
    try: attempt(); worked.append(name)
    except (OSError, subprocess.CalledProcessError): pass
print(json.dumps(worked))
"""
TREE = {"task/TASK.md": b"as given\n", "src/app.py": b"print()\n"}


def vandalize(box, path):
    return json.loads(python(box, f"path = {path!r}\n{VANDAL}"))


def test_a_read_only_sub_agent_is_really_read_only(tenant, box):
    upload_tree(box, TREE)
    runs_anything = {"default": "allow", "shell": "analyze", "files": [READ_ALL], "requireConfinement": True}
    reader = box.held_to(tenant.set_policy(runs_anything))
    result = reader.Exec(command="cat task/TASK.md; echo quiet > /dev/null")
    assert (result.stdout, result.exit_code, result.confined) == (b"as given\n", 0, True)
    assert vandalize(reader, "/workspace/task/TASK.md") == []
    for command in ("touch new", "mkdir /tmp/new", "cp src/app.py ~/new"):
        assert reader.Exec(argv=["python3", "-c", f"import os; exit(os.system({command!r}) > 0)"]).exit_code == 1
    with refused("POLICY_DENIED"):
        reader.Write(path="new")
    assert download_tree(box) == TREE
    assert box.held_to("readonly").Exec(command="cat task/TASK.md").confined

    # The same program does its damage for the parent.
    assert len(vandalize(box, "/workspace/task/TASK.md")) == 9


def test_a_protected_task_file_stays_as_it_was_given(tenant, box):
    upload_tree(box, TREE)
    protect = {"verdict": "deny", "operations": ["write", "delete"], "paths": ["/workspace/task/TASK.md"]}
    worker = box.held_to(tenant.set_policy({"extends": "open", "files": [protect]}, unique("task")))
    assert vandalize(worker, "/workspace/task/TASK.md") == []
    for call in (
        lambda: worker.Write(path="task/TASK.md"),
        lambda: worker.Exec(command="echo changed > task/TASK.md"),
        lambda: worker.Delete(path="task", recursive=True),
        lambda: worker.Move(source="task", destination="elsewhere"),
    ):
        with refused("POLICY_DENIED"):
            call()
    assert read(box, "task/TASK.md") == b"as given\n"

    result = worker.Exec(command="sed -i s/print/exit/ src/app.py && mkdir src/more /tmp/scratch && cat src/app.py")
    assert (result.stdout, result.confined) == (b"exit()\n", True)


def test_under_review_a_redirection_through_a_link_in_notes_cannot_write_elsewhere(tenant, box):
    upload_tree(box, TREE)
    box.sh("mkdir notes; cd notes; ln -s ../src/app.py file; ln -s ../src dir; ln -s ../src/new dangling")
    reviewer = box.held_to(tenant.set_policy(REVIEW))
    assert reviewer.sh("echo fine > notes/plain; cat notes/plain") == "fine\n"
    box.sh("ln -s today notes/latest")
    assert reviewer.sh("echo new > notes/latest; cat notes/today") == "new\n"
    for target in ("file", "dir/app.py", "dir/new", "dangling"):
        for sign in (">", ">>"):
            with refused("POLICY_DENIED"):
                reviewer.Exec(command=f"echo changed {sign} notes/{target}")

    # The link appears only after the command was checked and started.
    box.sh("mkfifo gate")
    late = reviewer.Exec(command="echo > notes/started; cat gate; echo changed > notes/late", future=True)
    eventually(lambda: exists(box, "notes/started"))
    box.sh("ln -s ../src/app.py notes/late; : > gate")
    assert (late.result().exit_code, b"Permission denied" in late.result().stderr) == (1, True)
    assert download_tree(box, "src") == {"app.py": b"print()\n"}
