"""A worker with many streams or a long prompt, on a device that computes nothing."""

import re

import pytest

from tests.cluster.cluster import Coordinator, Worker
from tests.e2e.harness import BINARY, Server, environment, ids, random_ids, sheaf, wait_for
from tests.oracle.tiny import write_tiny_gemma4
from tools.measure import server as launcher

LONGEST = 131072


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return write_tiny_gemma4(folder, tokenizer=False, max_position_embeddings=LONGEST)


def test_over_1024_streams_run_at_once_by_default(model):
    with launcher.Server(BINARY, "worker", [model], environment()) as server:
        request = {"prompt": ids([2, 3]), "ignore_eos": True, "max_tokens": 4000}
        streams = [server.api.Decode(**request) for _ in range(1100)]
        wait_for(lambda: server.metric("requests_running") == 1100)
        for stream in streams:
            stream.cancel()
        server.wait_until_idle()


def test_a_full_context_passes_through_a_coordinator(model):
    """Its steps take 2.4 s, which is longer than a worker may be silent."""
    with (
        Worker(model, "--kv-tokens", LONGEST) as worker,
        Coordinator([worker], "--worker-timeout", 2) as coordinator,
    ):
        made = coordinator.decode(prompt=ids(random_ids(LONGEST - 8, 1)))
        assert (len(made.tokens), made.last.length) == (8, LONGEST)
        assert coordinator.metric("failovers_total") == 0


def test_a_context_that_cannot_fit_is_refused_with_the_length_that_does(tmp_path):
    options = ["--gpu-memory", "20MB", "--max-streams", 8, "--step-tokens", 256]
    ports = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    longer = write_tiny_gemma4(tmp_path, max_position_embeddings=1 << 20)

    def refusal(context):
        log = sheaf("worker", longer, *ports, *options, "--context", context, code=1).stderr
        return int(re.search(rf"a context of {context} tokens does not fit.*: (\d+) does", log)[1])

    fits = refusal(1 << 20)
    assert refusal(fits + 1) == fits
    with Server(longer, *options, "--context", fits, command="worker") as server:
        assert server.api.Prefill(prompt=ids(random_ids(fits, 1))).length == fits


def test_only_page_tables_grow_with_the_context(model):
    """They take under a byte for each token of each slot. The pools are capped alike."""
    slots = 64

    def device_bytes(context):
        options = ["--context", context, "--kv-tokens", LONGEST, "--max-streams", slots]
        with Server(model, *options, command="worker") as server:
            return 1e9 * float(re.search(r"(\S+) GB of device memory", server.log())[1])

    assert device_bytes(LONGEST) - device_bytes(8192) < slots * LONGEST
