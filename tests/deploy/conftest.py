import os
import subprocess

import pytest

from tests.oracle.tiny import write_tiny_gemma4


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return write_tiny_gemma4(folder, max_position_embeddings=4096)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    subprocess.run(["tar", "-xzf", os.environ["SHEAF_ARCHIVE"], "-C", folder], check=True)
    return folder / "sheaf"


@pytest.fixture(scope="session")
def cluster(unpacked, tmp_path_factory):
    from tests.deploy.control_plane import ControlPlane
    from tests.deploy.node import Node

    folder = tmp_path_factory.mktemp("cluster")
    with ControlPlane(folder) as api, Node(api, folder, unpacked) as node:
        yield node


@pytest.fixture
def release(cluster, model):
    """Not yet installed, in a restricted namespace of its own."""
    from tests.deploy.release import Release

    with Release(cluster, model) as made:
        yield made
