"""Sparse latent attention gives the tokens that it gives alone, however it is served."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.e2e.harness import (
    BEYOND_BUFFERS,
    DEVICE,
    EXACT,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    sheaf,
)
from tools.synthetic.deepseek import Glm5Nvfp4
from tools.synthetic.folder import write_checkpoint

MODEL = replace(Glm5Nvfp4().tiny(), hidden_size=128, num_experts_per_tok=2, index_n_heads=8)
PROMPT = random_ids(50, seed=1) * 3  # past the indexer's top-k, and with drafts to look up
LENGTH = 60
SEEDED = {"temperature": 0.8, "seed": 5}
RANKS = pytest.mark.parametrize("ranks", [1, 3] if EXACT else [1])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    write_checkpoint(folder, MODEL)
    return folder


def serve(model, ranks, *options):
    devices = ",".join([DEVICE] * ranks)
    return Server(model, "--devices", devices, "--rank-timeout", 60, "--context", 2048, *options)


def decode(server, prompt, count, salt="", **fields):
    return server.decode(
        prompt=ids(prompt), max_tokens=count, cache_salt=salt, **{"sampling": SEEDED} | fields
    )


@pytest.fixture(scope="module")
def plain(model):
    with serve(model, 1, "--draft", "none") as running:
        yield running


@pytest.fixture(scope="module")
def alone(plain):
    return decode(plain, PROMPT, LENGTH).tokens


@RANKS
def test_prefix_hits_batches_and_small_steps_change_nothing(model, alone, ranks):
    with serve(model, ranks, "--step-tokens", 23, "--max-streams", 3) as server:
        with ThreadPoolExecutor(4) as threads:
            calls = [threads.submit(decode, server, PROMPT, LENGTH, str(i)) for i in range(4)]
        for call in calls:
            assert_same_tokens(call.result().tokens, alone)
        next_turn = decode(server, PROMPT + alone[:50], 10, "0")
    assert next_turn.last.usage.cached_tokens == 192 or not EXACT
    assert_same_tokens(next_turn.tokens, alone[50:])


@RANKS
def test_drafts_change_nothing(model, plain, ranks):
    """The bias makes the text repeat, so that some drafts are right and some are wrong."""
    fields = {"sampling": SEEDED | {"logit_bias": dict.fromkeys([7, 8, 9], 12)}}
    with serve(model, ranks, "--draft", "lookup") as server:
        drafted = decode(server, PROMPT, LENGTH, **fields)
        assert (
            0 < server.metric("draft_accepted_tokens_total") < server.metric("draft_tokens_total")
        )
    assert_same_tokens(drafted.tokens, decode(plain, PROMPT, LENGTH, **fields).tokens)


def test_a_preempted_stream_resumes(model, plain, alone):
    count = BEYOND_BUFFERS + 100
    with serve(model, 1, "--max-streams", 1) as single:
        stalled = single.unread_stream(prompt=ids(PROMPT), max_tokens=count, sampling=SEEDED)
        first = next(stalled)
        assert_same_tokens(decode(single, PROMPT, LENGTH, "other").tokens, alone)
        resumed = Completion([first, *stalled])
        assert single.metric("preemptions_total") > 0
    assert_same_tokens(resumed.tokens, decode(plain, PROMPT, count).tokens)


def test_decode_agrees_with_scoring(plain):
    made = decode(plain, PROMPT, 20, "scored", logprobs=True)
    scored = plain.api.Prefill(prompt=ids(PROMPT + made.tokens), logprobs=True).logprobs
    assert scored[-20:] == pytest.approx(made.logprobs, abs=1e-6 if EXACT else 0.25)


@pytest.mark.parametrize("command", [["score", "--prompt-ids", "2,3"]])
def test_an_fp8_cache_is_refused(model, command):
    refusal = sheaf(*command, model, "--kv", "fp8", code=1).stderr
    assert "--kv fp8 is not supported with latent attention" in refusal
