import fcntl
from contextlib import contextmanager

import pytest

from harness import Tenant, install, web


@contextmanager
def cluster_lock(alone):
    """Tests share the cluster, but one marked `alone` has it to itself. The gate keeps newcomers from starving it."""
    with (install.STATE / "gate.lock").open("a") as gate, (install.STATE / "tests.lock").open("a") as cluster:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(cluster, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        with cluster_lock(alone=False):
            install.prepare()


@pytest.fixture(autouse=True)
def turn(request):
    with cluster_lock(alone=request.node.get_closest_marker("alone")):
        yield


@pytest.fixture
def new_tenant(turn):
    """Makes tenants, which are deleted after the test."""
    made = []

    def make(*args, **options):
        made.append(Tenant(*args, **options))
        return made[-1]

    yield make
    for tenant in made:
        tenant.delete()


@pytest.fixture
def tenant(new_tenant):
    """A tenant whose policy allows everything."""
    return new_tenant()


@pytest.fixture
def box(tenant):
    return tenant.open()


@pytest.fixture
def site(turn, tmp_path):
    with web.serving(tmp_path) as site:
        yield site
