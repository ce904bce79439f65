import os
from pathlib import Path

import pytest

from tests.e2e.harness import CONTEXT, Server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """SHEAF_TEST_MODEL names a folder to use in place of the tiny model."""
    if given := os.environ.get("SHEAF_TEST_MODEL"):
        return Path(given).resolve()
    from tests.oracle.tiny import write_tiny_gemma4

    folder = tmp_path_factory.mktemp("tiny", numbered=False)
    return write_tiny_gemma4(folder, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def quiet(model):
    """A lone server that nothing disturbs, whose answers are the expected ones."""
    with Server(model, "--max-streams", 32, "--kv-tokens", 4 * CONTEXT, OMP_NUM_THREADS="1") as one:
        yield one
