"""A worker whose device hangs or fails."""

import os
import re
from pathlib import Path

import pytest

from tests.cluster.cluster import Coordinator, Worker
from tests.e2e import harness
from tests.e2e.harness import PATIENCE, Completion, ids, refused, wait_for

REQUEST = {"prompt": ids([2, 3]), "sampling": {"seed": 1}, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def faulty(request, model, tmp_path, monkeypatch):
    options = getattr(request, "param", [])
    monkeypatch.setattr(harness, "BINARY", Path(os.environ["FAULTY_BINARY"]).resolve())
    with Worker(model, *options, FAULTS_FOLDER=str(tmp_path)) as worker:
        monkeypatch.undo()
        yield worker


@pytest.mark.parametrize("faulty", [["--step-timeout", 2]], indirect=True)
def test_a_hang_turns_health_red_until_it_ends(faulty, quiet, tmp_path):
    with Coordinator([faulty]) as coordinator:
        (tmp_path / "hang").touch()
        stream = coordinator.api.Decode(**REQUEST)
        wait_for(lambda: faulty.get("/livez")[0] == faulty.get("/readyz")[0] == 503)
        assert faulty.health() == "NOT_SERVING"
        coordinator.await_workers(0)
        (tmp_path / "hang").unlink()
        assert Completion(stream).tokens == quiet.decode(**REQUEST).tokens
        wait_for(lambda: faulty.get("/livez")[0] == faulty.get("/readyz")[0] == 200)


def test_a_failure_ends_the_worker_with_1_and_its_streams_move(faulty, model, quiet, tmp_path):
    with Worker(model) as spare, Coordinator([faulty, spare]) as coordinator:
        (tmp_path / "fail").touch()
        expected = quiet.decode(**REQUEST).tokens
        while not coordinator.metric("failovers_total"):
            assert coordinator.decode(**REQUEST).tokens == expected
        faulty.expected_exit = 1
        assert faulty.process.wait(PATIENCE) == 1 and "fell off the bus" in faulty.log()


@pytest.mark.parametrize("faulty", [["--devices", "cpu,cpu,cpu"]], indirect=True)
def test_a_failure_of_one_rank_is_named_and_stops_all(faulty, tmp_path):
    stream = faulty.api.Decode(prompt=ids([2, 3]), ignore_eos=True)
    next(stream)
    (tmp_path / re.search(r"rank 2 is process (\d+)", faulty.log())[1]).touch()
    with refused("UNAVAILABLE", "rank 2: fell off the bus"):
        list(stream)
    faulty.expected_exit = 1
    assert faulty.process.wait(PATIENCE) == 1 and "rank 2: fell off the bus" in faulty.log()
