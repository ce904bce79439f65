import functools

import pytest

from tests.e2e.harness import Server
from tests.oracle.multimodal import write_multimodal


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda case: write_multimodal(tmp_path_factory.mktemp(case), case))


@pytest.fixture(scope="session")
def gemma(folder_of):
    return folder_of("gemma4")


@pytest.fixture(scope="session")
def server(gemma):
    with Server(gemma, "--kv-tokens", 8192, OMP_NUM_THREADS="1") as one:
        yield one
