"""A session that comes back from host memory goes on exactly as one that never left the device.

The two run the same steps on the same bits, so they are equal on a GPU too.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.e2e.harness import (
    DEVICE,
    EXACT,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    sheaf,
)
from tools.synthetic.deepseek import Glm5Nvfp4
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.qwen3_5 import Qwen35

CONTEXT = 512
SMALL = ["--context", CONTEXT, "--kv-tokens", CONTEXT, "--max-streams", 2, "--token-gap", 0]
PROMPT = random_ids(300, seed=1)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    small = replace(
        Qwen35().tiny(), hidden_size=64, linear_num_value_heads=2, num_experts_per_tok=2
    )
    write_checkpoint(folder, small)
    return folder


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    write_checkpoint(
        folder, replace(Glm5Nvfp4().tiny(), hidden_size=64, num_hidden_layers=1, index_n_heads=8)
    )
    return folder


def turn(server, prompt, salt="", count=8):
    return server.sample(prompt, count, salt, logprobs=True)


def evict_all(server):
    for seed in range(server.report().cache_tokens // 400 + 7):
        server.api.Prefill(prompt=ids(random_ids(CONTEXT - 20, seed=100 + seed)))


def next_turn(server, salt, between):
    first = turn(server, PROMPT, salt)
    between(server)
    return turn(server, PROMPT + first.tokens + random_ids(20, seed=2), salt)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("model", ["--draft", "lookup"]),
        ("model", ["--kv", "fp8"]),
        ("hybrid", []),
        ("model", ["--devices", "cpu,cpu"]),
        ("hybrid", ["--devices", "cpu,cpu"]),
        ("latent", ["--devices", "cpu,cpu,cpu"]),
    ],
    ids=[
        "windows_and_drafts",
        "fp8",
        "recurrent",
        "windows_on_ranks",
        "recurrent_on_ranks",
        "latent_on_ranks",
    ],
)
def test_an_evicted_session_comes_back(request, name, options):
    with Server(request.getfixturevalue(name), *SMALL, "--host-kv", "400MB", *options) as server:
        assert server.metric("host_kv_allocated_bytes") == 0
        stayed = next_turn(server, "stays", lambda _: None)
        assert server.metric("host_kv_restores_total") == 0
        returned = next_turn(server, "leaves", evict_all)
        assert server.metric("host_kv_restores_total") == 1
        assert server.metric("host_kv_loaded_bytes_total") > 0
        assert returned.last.usage.cached_tokens == stayed.last.usage.cached_tokens >= 256
        assert (returned.tokens, returned.logprobs) == (stayed.tokens, stayed.logprobs)
        assert turn(server, PROMPT, "another's").last.usage.cached_tokens == 0


def test_without_the_tier_it_is_computed_again(model):
    with Server(model, *SMALL, *([] if DEVICE == "cpu" else ["--host-kv", "0"])) as server:
        assert next_turn(server, "", evict_all).last.usage.cached_tokens == 0
        assert server.metric("host_kv_saved_bytes_total") == 0


def test_a_full_tier_drops_the_oldest(model):
    with Server(model, *SMALL, "--host-kv", "1MB") as server:
        assert next_turn(server, "", evict_all).last.usage.cached_tokens == 0
        assert server.metric("host_kv_evicted_pages_total") > 0
        assert server.metric("host_kv_allocated_bytes") <= 1e6


def test_a_preempted_stream_is_parked(model):
    """Both start, and then outgrow the device."""
    prompts = [random_ids(100, seed) for seed in (3, 4)]
    with Server(model, *SMALL, "--host-kv", "400MB") as server:
        with ThreadPoolExecutor(2) as threads:
            while not server.metric("preemptions_total"):
                calls = list(threads.map(lambda prompt: turn(server, prompt, "", 400), prompts))
        assert server.metric("host_kv_restores_total") > 0
        for prompt, call in zip(prompts, calls if EXACT else [], strict=False):
            assert_same_tokens(call.tokens, turn(server, prompt, "alone", 400).tokens)


def test_more_than_the_machine_has_is_refused(model):
    failed = sheaf("bench", model, "--host-kv", "100000GB", code=1)
    assert "--host-kv asks for 1e+05 GB, and this machine or container has" in failed.stderr
