import pytest

from tests.e2e.harness import CONTEXT, Server
from tests.oracle.tiny import write_tiny_gemma4


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny", numbered=False)
    return write_tiny_gemma4(folder, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def server(model):
    with Server(model, "--kv-tokens", 2 * CONTEXT) as running:
        yield running
