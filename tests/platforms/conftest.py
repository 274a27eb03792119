"""Puts sandboxes on the platform that `--platform` names. The script of that name in hack/platforms adds it first."""

import pytest

ON_VM = {"nodeSelector": {"kubernetes.io/hostname": "vm"}, "tolerations": [{"key": "vm", "operator": "Exists"}]}
TEMPLATES = {
    "runc": {},
    "gvisor": {"runtimeClassName": "gvisor"},
    "kube-router": {},
    "vm-node": {"podTemplate": {"spec": ON_VM}},
    "registry": {},
}


def pytest_addoption(parser):
    parser.addoption(
        "--platform", choices=TEMPLATES, default="runc", help="where the conformance suite's sandboxes run"
    )


@pytest.fixture
def platform(request):
    return request.config.getoption("--platform")


@pytest.fixture
def platform_tenant(new_tenant, platform):
    """Makes a tenant whose template has these fields, and runs on the platform."""
    return lambda **template: new_tenant(template=TEMPLATES[platform] | template)
