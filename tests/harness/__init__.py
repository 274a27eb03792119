"""What the end-to-end tests share. They run in the node's network, against the installed chart."""

from harness.api import Api, Box, Refused, outcome, refusal, refused
from harness.cluster import HACK, ROOT, SANDBOXES, SYSTEM, apply, eventually, get, kubectl, run, unique
from harness.tenant import BUSYBOX, PYTHON, Tenant

__all__ = [
    "BUSYBOX",
    "HACK",
    "PYTHON",
    "ROOT",
    "SANDBOXES",
    "SYSTEM",
    "Api",
    "Box",
    "Refused",
    "Tenant",
    "apply",
    "eventually",
    "get",
    "kubectl",
    "outcome",
    "refusal",
    "refused",
    "run",
    "unique",
]
