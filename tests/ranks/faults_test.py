"""A worker's ranks as processes: how they join, serve, stop and fail."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import shutil
import signal
import socket
import struct
from pathlib import Path

import pytest

from tests.e2e import harness
from tests.e2e.harness import BINARY, DEVICE, PATIENCE, Server, ids, refused, wait_for
from tests.oracle.tiny import write_tiny_gemma4
from tests.ranks.joining import Cluster

NOTE_FAULT = 6  # of worker/ranks/link.h
PROMPT = ids([2, 3, 4])
ALL, LAST = slice(None), slice(-1, None)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return write_tiny_gemma4(folder, tokenizer=False, max_position_embeddings=harness.CONTEXT)


def worker(model, ranks, *options, **more):
    devices = ",".join([DEVICE] * ranks)
    return Server(model, "--devices", devices, *options, command="worker", **more)


def children(server):
    return {int(r): int(pid) for r, pid in re.findall(r"rank (\d+) is process (\d+)", server.log())}


def have_ended(pids):
    def state(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]

    return all(state(pid) in (None, "Z") for pid in pids)


def open_stream(server):
    stream = server.api.Decode(prompt=PROMPT, ignore_eos=True, sampling={"seed": 1})
    next(stream)
    return stream


def assert_all_stop(server, stream, words):
    health = server.connect("grpc.health.v1.Health").Watch()
    with refused("UNAVAILABLE", words):
        list(stream)
    with contextlib.suppress(harness.grpc.RpcError):  # The port may have closed already.
        assert 2 in (reply.status for reply in health)
    server.expected_exit = 1
    assert server.process.wait(PATIENCE) == 1
    wait_for(lambda: have_ended(children(server).values()))
    assert words in server.log()


def fingerprint(server):
    return server.api.ListModels().models[0].fingerprint


def test_streams_run_together_and_a_signal_stops_every_rank(model):
    rules = [{"seed": 1, "top_k": 9}, {"temperature": 0}, {"seed": 2, "presence_penalty": 1}]

    def complete(server):
        calls = [
            server.api.Decode(prompt=PROMPT, max_tokens=20, ignore_eos=True, sampling=each)
            for each in rules
        ]
        return [token for call in calls for token in harness.Completion(call).tokens]

    with worker(model, 1) as alone, worker(model, 3) as shared:
        harness.assert_same_tokens(complete(shared), complete(alone))
        assert fingerprint(shared) == fingerprint(alone)
        ranks = children(shared).values()
        for pid in ranks:  # as from a terminal, which signals the whole group
            os.kill(pid, signal.SIGINT)
        assert shared.decode(prompt=PROMPT, max_tokens=2).tokens
    assert have_ended(ranks)


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "has gone"), (signal.SIGSTOP, "has not answered")]
)
def test_a_rank_fails_in_mid_stream(model, number, words):
    with worker(model, 3) as server:
        stream = open_stream(server)
        pid = children(server)[2]
        os.kill(pid, number)
        assert_all_stop(server, stream, f"rank 2 (process {pid}) {words}")


def test_a_rank_that_lives_but_does_no_work_is_named(model):
    """A debugger's stop holds only the working thread, so the rank goes on sending beats."""
    seize, interrupt = 0x4206, 0x4207
    with worker(model, 3, "--rank-timeout", 2) as server:
        stream = open_stream(server)
        pid = children(server)[1]
        if any(
            ctypes.CDLL(None).ptrace(request, pid, None, None) for request in (seize, interrupt)
        ):
            pytest.skip("this system does not allow ptrace")
        assert_all_stop(server, stream, "has stalled")
        os.waitpid(pid, 0)
        # Within a GPU's graph, no rank can be seen to be behind the others.
        assert f"rank 1 (process {pid}) has stalled" in server.log() or not harness.EXACT


def test_an_idle_worker_notices_a_lost_rank(model):
    with worker(model, 2) as server:
        server.expected_exit = 1
        os.kill(children(server)[1], signal.SIGKILL)
        assert server.process.wait(PATIENCE) == 1
        assert "rank 1 (process" in server.log()


def test_a_killed_rank_0_leaves_no_process(model):
    with worker(model, 3) as server:
        stream = open_stream(server)
        os.kill(children(server)[1], signal.SIGSTOP)
        server.expected_exit = -signal.SIGKILL
        server.process.kill()
        wait_for(lambda: have_ended(children(server).values()))
        stream.cancel()


def test_a_rank_that_cannot_load_stops_the_start(model):
    arguments = ["score", model, "--prompt-ids", "1,2", "--devices", f"{DEVICE},{DEVICE}"]
    result = harness.sheaf(*arguments, "--gpu-memory", "0.01MB", code=1)
    assert re.search(r"rank \d: the weights and working memory take", result.stderr)


def assert_exit(rank, code, words):
    log = rank.communicate(timeout=PATIENCE)[1]
    assert rank.returncode == code and words in log, log


def with_bytes_changed(model, folder, name, which):
    """A copy of the model, with the bytes `which` changed in the first tensor ending in `name`."""
    shutil.copytree(model, folder)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    key = next(key for key in shards if key.endswith(name))
    data = bytearray((folder / shards[key]).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for offset in range(*json.loads(data[8:start])[key]["data_offsets"])[which]:
        data[start + offset] ^= 1
    (folder / shards[key]).write_bytes(data)
    return folder


def test_only_a_matching_rank_joins_by_address(model, tmp_path):
    wrong_token = tmp_path / "wrong"
    wrong_token.write_text("another secret, just as long")
    same_token = tmp_path / "same"
    same_token.write_text("\ufeffa secret of some length\r\n")
    other_model = write_tiny_gemma4(
        tmp_path / "other", seed=1, tokenizer=False, max_position_embeddings=harness.CONTEXT
    )
    one_expert_off = with_bytes_changed(model, tmp_path / "off", "experts.7.up_proj.weight", ALL)
    other_build = Path(shutil.copyfile(BINARY, tmp_path / "sheaf"))
    other_build.chmod(0o755)
    with other_build.open("ab") as file:
        file.write(b"\0")

    with Cluster(model, tmp_path) as cluster:
        refusals = [
            ("has another token", cluster.join(model, token=wrong_token)),
            ("has another checkpoint", cluster.join(other_model)),
            ("has another checkpoint", cluster.join(one_expert_off)),
            ("is another build", cluster.join(model, binary=other_build)),
        ]
        for words, rank in refusals:
            assert_exit(rank, 1, words)
            wait_for(lambda words=words: words in cluster.server.log())
        with socket.create_connection(cluster.address.split(":")) as stranger:
            stranger.sendall(struct.pack("<III764s", NOTE_FAULT, 768, 1, b"its own words"))
            wait_for(lambda: "does not speak as a rank" in cluster.server.log())
        assert "its own words" not in cluster.server.log()
        assert cluster.server.health() == "NOT_SERVING"

        rank = cluster.join(shutil.copytree(model, tmp_path / "copy"), token=same_token)
        wait_for(lambda: "Ready" in cluster.server.log())
        assert len(cluster.server.decode(prompt=PROMPT, max_tokens=8).tokens) == 8
        cluster.server.process.terminate()
        assert_exit(rank, 0, "rank 1 of 2 is loaded")
        cluster.server.process.wait(PATIENCE)


def test_the_fingerprint_is_of_the_bytes_that_the_ranks_serve(model, tmp_path):
    """The last expert is the second rank's, and one bit of it escapes the sample."""
    damaged = with_bytes_changed(model, tmp_path / "damaged", "experts.7.up_proj.weight", LAST)
    with Cluster(model, tmp_path) as cluster, worker(model, 1) as a, worker(damaged, 1) as b:
        cluster.join(damaged)
        wait_for(lambda: "Ready" in cluster.server.log())
        assert fingerprint(a) != fingerprint(b) == fingerprint(cluster.server)


def test_a_rank_on_another_host_exits_when_rank_0_is_lost(model, tmp_path):
    with Cluster(model, tmp_path) as cluster:
        rank = cluster.join(model)
        wait_for(lambda: "Ready" in cluster.server.log())
        stream = open_stream(cluster.server)
        cluster.server.expected_exit = -signal.SIGKILL
        cluster.server.process.kill()
        assert_exit(rank, 1, f"rank 0 ({cluster.address}) has gone")
        stream.cancel()


TWO_DEVICES = ["--devices", f"{DEVICE},{DEVICE}"]


def read_children(rank):
    """The processes of a `sheaf rank` with two devices."""
    found = (re.search(r"is process (\d+)", line) for line in rank.stderr)
    return [int(match[1]) for match in itertools.islice(filter(None, found), 2)]


def test_a_host_with_two_devices_fails_with_either(model, tmp_path):
    """One rank never joins, so it is not rank 0 that tells the second process to stop."""
    with Cluster(model, tmp_path, ranks=4) as cluster:
        host = cluster.join(model, more=TWO_DEVICES)
        pids = read_children(host)
        os.kill(pids[1], signal.SIGKILL)
        assert_exit(host, 1, f"process {pids[1]} has failed")
        assert have_ended(pids)
        cluster.server.expected_exit = -signal.SIGKILL
        cluster.server.process.kill()


def test_a_rank_outlasts_sigterm_only_for_its_drain_timeout(model, tmp_path):
    with Cluster(model, tmp_path) as cluster:
        rank = cluster.join(model, more=["--drain-timeout", "1"])
        wait_for(lambda: "Ready" in cluster.server.log())
        cluster.server.expected_exit = 1
        rank.terminate()
        assert rank.wait(PATIENCE) == cluster.server.process.wait(PATIENCE) == 1


def test_ranks_that_have_not_joined_obey_sigterm_at_once(model, tmp_path):
    with Cluster(model, tmp_path) as cluster:
        cluster.server.expected_exit = -signal.SIGKILL
        cluster.server.process.kill()
        cluster.server.process.wait()
        host = cluster.join(model, more=[*TWO_DEVICES, "--drain-timeout", "3600"])
        pids = read_children(host)
        host.terminate()
        assert host.wait(PATIENCE) == 0 and have_ended(pids)
