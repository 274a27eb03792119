from contextlib import ExitStack

import pytest

from harness import Tenant, install, web
from harness.node import cluster_lock


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        with cluster_lock(alone=False):
            install.prepare()


def pytest_collection_modifyitems(items):
    """Runs the files in the order of their names, so that moving one to another folder changes nothing.

    A test marked `alone` can leave traces: the kubelet waits longer each time it restarts a killed gateway, until a
    later test replaces the pod. test_upgrade.py reinstalls the chart, and comes after all the others that are marked.
    """
    items.sort(key=lambda item: item.path.name)


@pytest.fixture(autouse=True)
def turn(request):
    with cluster_lock(alone=request.node.get_closest_marker("alone")):
        yield


@pytest.fixture
def new_tenant(turn):
    """Makes tenants, which are deleted after the test. One that cannot be deleted does not keep the others."""
    with ExitStack() as cleanup:

        def make(*args, **options):
            tenant = Tenant(*args, **options)
            cleanup.callback(tenant.delete)
            return tenant

        yield make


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
