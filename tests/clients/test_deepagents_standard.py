"""LangChain's own tests of a sandbox backend."""

import inspect

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from harness import Tenant
from harness.sdk import client
from thimble.deepagents import ThimbleBackend

OUTDATED = {
    "test_write_existing_file_fails": "the protocol says that write overwrites",
    "test_glob_with_directories": "the protocol says that glob never matches directories",
    **dict.fromkeys(
        (
            "test_glob",
            "test_glob_basic_pattern",
            "test_glob_hidden_files_explicitly",
            "test_glob_with_character_class",
            "test_glob_with_question_mark",
        ),
        "the protocol says that glob returns absolute paths",
    ),
}

for name, member in vars(SandboxIntegrationTests).items():
    if name in OUTDATED:
        pytest.mark.xfail(reason=OUTDATED[name], raises=AssertionError, strict=True)(member)
    if inspect.iscoroutinefunction(member):
        pytest.mark.asyncio(member)


@pytest.fixture(scope="module")
def shared():
    """One sandbox serves all of a worker's tests. The first test makes it, as only a test holds the cluster's lock."""
    made = {}
    yield made
    if made:
        made["tenant"].delete()


class TestThimbleBackend(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, shared, turn):
        if not shared:
            tenant = Tenant()
            shared.update(tenant=tenant, backend=ThimbleBackend(client(tenant), thread="standard"))
        return shared["backend"]

    @pytest.fixture
    def sandbox_backend(self, sandbox):
        return sandbox
