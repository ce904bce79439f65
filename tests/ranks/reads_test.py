"""The bytes of a checkpoint that each rank's process touches between its start and its exit."""

import collections
import re

import pytest

from tests.e2e.harness import PATIENCE, sheaf, wait_for
from tests.ranks.joining import Cluster
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import Gemma4

# A fifth of Gemma 4, at its full width. Its pattern of layers repeats after six.
MODEL = Gemma4(num_hidden_layers=6, vocab_size=262144 // 5 // 256 * 256)
SMALL = ["--context", 64, "--kv-tokens", 64, "--head", "stored"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are holes, which take no room."""
    folder = tmp_path_factory.mktemp("gemma4")

    def leave_holes(files, _seed):
        for file in files:
            file.create()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tools.synthetic.folder.write_files", leave_holes)
        write_checkpoint(folder, MODEL)
    return folder


def test_each_of_four_ranks_holds_about_a_quarter(model):
    printed = sheaf("inspect", model).stdout
    assert 25 <= float(re.search(r"each of 4 ranks .* \((.*)%\)", printed)[1]) <= 30


def test_each_of_four_ranks_reads_about_a_quarter(model, tmp_path):
    """Rank 0, a child of it, and two that join by address."""
    with Cluster(model, tmp_path, "--devices", "cpu,cpu", *SMALL, ranks=4) as cluster:
        ranks = [cluster.join(model) for _ in range(2)]
        wait_for(lambda: "Ready" in cluster.server.log())
        cluster.server.process.terminate()
        cluster.server.process.wait(PATIENCE)
        logs = [cluster.server.log(), *(rank.communicate(timeout=PATIENCE)[1] for rank in ranks)]

    total = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    shares = collections.Counter()
    for process, size in re.findall(r"process (\d+) has read (\d+) bytes", "".join(logs)):
        shares[process] += int(size) / total
    print(f"of {total / 1e9:.2f} GB:", *(f"{share:.1%}" for share in shares.values()))
    assert len(shares) == 4 and all(0.25 <= share <= 0.3 for share in shares.values())
