import pytest

from tests.chat.toy import TAGGED, write_toy
from tests.e2e.harness import CONTEXT, Server


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy", numbered=False))


@pytest.fixture(scope="session")
def server(toy):
    with Server(toy, "--chat-template", TAGGED, "--kv-tokens", 2 * CONTEXT) as running:
        yield running
