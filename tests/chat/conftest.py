import tempfile
from pathlib import Path

import pytest

from tests.chat.front import CHATML, Front
from tests.chat.toy import TAGGED, write_toy
from tests.e2e.harness import CONTEXT, Server


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy", numbered=False))


@pytest.fixture(scope="session")
def server(toy):
    with Server(toy, "--chat-template", TAGGED, "--kv-tokens", 2 * CONTEXT) as running:
        yield running


@pytest.fixture
def front(server, tmp_path):
    proto, opened = server.api.ListModels().DESCRIPTOR.file, []

    def start(template=CHATML, tokenizer=None):
        opened.append(Front(proto, Path(tempfile.mkdtemp(dir=tmp_path)), template, tokenizer))
        return opened[-1]

    yield start
    for each in opened:
        each.close()
