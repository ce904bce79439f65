import pytest

from tests.agents.scripted import Scripted
from tests.agents.streams_test import PIECES


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    options = ["--allowed-origins", "https://app.example/", "--allowed-hosts", "sheaf.example"]
    with Scripted(tmp_path_factory.mktemp("model"), *options, pieces=PIECES) as running:
        yield running
