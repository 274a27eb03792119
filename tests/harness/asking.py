"""A policy that asks, for the tests of approvals."""

from harness.api import refused

POLICY = {
    "default": "ask",
    "shell": "analyze",
    "rules": [
        {"name": "look", "verdict": "allow", "match": ["cat ...", "ls ...", "echo ..."]},
        {
            "name": "change",
            "verdict": "ask",
            "match": ["tee ...", "mkdir ..."],
            "reason": "Changes are reviewed.",
            "alternative": "Propose a patch.",
        },
        {"name": "fetch", "verdict": "ask", "match": ["curl ..."]},
        {"name": "remove", "verdict": "deny", "match": ["rm ..."]},
    ],
}
# Each run adds one x to the file `runs`.
COUNTED = {"command": "tee -a runs", "stdin": b"x"}


def ask(call, **request):
    """Makes a call that must need approval, and returns the approval's id."""
    with refused("APPROVAL_REQUIRED") as error:
        call(**request)
    return error.metadata["approval"]


def runs(box):
    return len(box.Exec(command="cat runs").stdout)
