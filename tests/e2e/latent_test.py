"""Sparse latent attention gives the tokens that it gives alone, however it is served."""

import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.e2e.harness import (
    BEYOND_BUFFERS,
    DEVICE,
    EXACT,
    SEEDED,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    sheaf,
)
from tools.synthetic.deepseek import Glm5Nvfp4
from tools.synthetic.folder import write_checkpoint

MODEL = replace(
    Glm5Nvfp4().tiny(),
    hidden_size=128,
    intermediate_size=64,
    num_attention_heads=8,
    qk_nope_head_dim=32,
    v_head_dim=32,
    num_experts_per_tok=2,
    index_n_heads=8,
    num_nextn_predict_layers=1,
)
PROMPT = random_ids(150, seed=1)  # past the indexer's top-k
LENGTH = 60
RANKS = [1, 3] if EXACT else [1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    write_checkpoint(folder, MODEL)
    return folder


def serve(model, ranks, *options):
    devices = ",".join([DEVICE] * ranks)
    return Server(model, "--devices", devices, "--rank-timeout", 60, "--context", 2048, *options)


@pytest.fixture(scope="module")
def plain(model):
    with serve(model, 1, "--draft", "none") as running:
        yield running


@pytest.fixture(scope="module")
def alone(plain):
    return plain.sample(PROMPT, LENGTH).tokens


@pytest.mark.parametrize("ranks", RANKS)
def test_prefix_hits_batches_and_small_steps_change_nothing(model, alone, ranks):
    with serve(model, ranks, "--step-tokens", 23, "--max-streams", 3) as server:
        with ThreadPoolExecutor(4) as threads:
            calls = [threads.submit(server.sample, PROMPT, LENGTH, str(i)) for i in range(4)]
        for call in calls:
            assert_same_tokens(call.result().tokens, alone)
        next_turn = server.sample(PROMPT + alone[:50], 10, "0")
    assert next_turn.last.usage.cached_tokens == 192 or not EXACT
    assert_same_tokens(next_turn.tokens, alone[50:])


def test_drafts_change_nothing_and_ranks_make_the_same(model, plain):
    """The bias leaves few tokens, so that some of the MTP layer's drafts are right."""
    fields = {"sampling": SEEDED | {"logit_bias": dict.fromkeys([7, 8, 9], 14)}}
    expected, counts = plain.sample(PROMPT, LENGTH, **fields).tokens, set()
    for ranks in RANKS:
        with serve(model, ranks) as server:
            assert_same_tokens(server.sample(PROMPT, LENGTH, **fields).tokens, expected)
            server.api.Prefill(prompt=ids([2]))  # A step's metrics follow its replies.
            counts.add(tuple(server.metric(f"draft_{s}tokens_total") for s in ["accepted_", ""]))
    [(accepted, made)] = counts
    assert 0 < accepted < made


@pytest.mark.skipif(not EXACT, reason="a GPU would show nothing more")
def test_eight_ranks_hold_eight_times_the_tokens(model):
    """Each rank has the memory of the single one. Its smaller share of weights adds a little."""

    def longest_context(ranks):
        options = "--prompt-ids 2,3 --gpu-memory 64MB --step-tokens 8 --context 200000"
        devices = ",".join([DEVICE] * ranks)
        refusal = sheaf("generate", model, "--devices", devices, *options.split(), code=1).stderr
        return int(re.search(r"(\d+) does", refusal)[1])

    assert 8 < longest_context(8) / longest_context(1) < 9


def test_a_preempted_stream_resumes(model, plain, alone):
    count = BEYOND_BUFFERS + 100
    with serve(model, 1, "--max-streams", 1) as single:
        stalled = single.unread_stream(prompt=ids(PROMPT), max_tokens=count, sampling=SEEDED)
        first = next(stalled)
        assert_same_tokens(single.sample(PROMPT, LENGTH, "other").tokens, alone)
        resumed = Completion([first, *stalled])
        assert single.metric("preemptions_total") > 0
    assert_same_tokens(resumed.tokens, plain.sample(PROMPT, count).tokens)


def test_decode_agrees_with_scoring(plain):
    made = plain.sample(PROMPT, 20, "scored", logprobs=True)
    scored = plain.api.Prefill(prompt=ids(PROMPT + made.tokens), logprobs=True).logprobs
    errors = [abs(a - b) for a, b in zip(scored[-20:], made.logprobs, strict=True)]
    # On a GPU, rounding tips a few of the indexer's choices.
    assert max(errors) < 1e-6 if EXACT else statistics.median(errors) < 0.05


@pytest.mark.parametrize("command", [["score", "--prompt-ids", "2,3"], ["inspect"]])
def test_an_fp8_cache_is_refused(model, command):
    refusal = sheaf(*command, model, "--kv", "fp8", code=1).stderr
    assert "--kv fp8 is not supported with latent attention" in refusal


def test_inspect_tells_what_each_rank_caches(model):
    printed = sheaf("inspect", model).stdout
    assert "8 heads over a latent of 128, and an indexer that chooses 64 tokens" in printed
    entry_bytes = 2 * (MODEL.kv_lora_rank + MODEL.head_dim + 128)
    assert f"keep every token: {2 * entry_bytes / 1000} kB of KV a token" in printed
    assert re.search(rf"each of 8 ranks .* {2 * entry_bytes // 8} B of KV a token", printed)
