"""A model with recurrent states gives the tokens that it gives alone, however it is served."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.e2e.harness import (
    BEYOND_BUFFERS,
    EXACT,
    SEEDED,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
)
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4_e4b import Gemma4E4B
from tools.synthetic.nemotron import NemotronNvfp4
from tools.synthetic.qwen3_5 import Qwen35

PROMPT = random_ids(150, seed=1)
LENGTH = 130  # past the reply's first snapshot


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_checkpoint(folder, replace(Qwen35().tiny(), hidden_size=128, num_experts_per_tok=2))
    return folder


@pytest.fixture(scope="module")
def plain(hybrid):
    with Server(hybrid, "--context", 2048) as running:
        yield running


@pytest.fixture(scope="module")
def alone(plain):
    return plain.sample(PROMPT, LENGTH, "first").tokens


@pytest.mark.parametrize(
    ("kept", "cached"),
    [(0, 128), (100, 128), (120, 256)],
    ids=["the_prompt_again", "a_cut", "a_next_turn"],
)
def test_a_snapshot_changes_nothing(plain, alone, kept, cached):
    made = plain.sample(PROMPT + alone[:kept], 10, "first")
    assert made.last.usage.cached_tokens == cached
    assert_same_tokens(made.tokens, alone[kept : kept + 10])


def test_a_turn_without_the_last_ones_reasoning_resumes_before_it(plain, alone):
    prompt = PROMPT[:-8] + random_ids(30, seed=2)
    made = plain.sample(prompt, 10, "first")
    assert made.last.usage.cached_tokens == 128
    assert_same_tokens(made.tokens, plain.sample(prompt, 10, "second").tokens)


def test_a_stop_leaves_the_cache_right(plain, alone):
    stop = next(at for at in range(114, LENGTH) if alone[at] not in alone[:at])
    plain.sample(PROMPT, LENGTH, "stopped", stop_token_ids=[alone[stop]])
    made = plain.sample(PROMPT + alone[:stop], LENGTH - stop, "stopped")
    assert_same_tokens(made.tokens, alone[stop:])


def test_batches_and_small_steps_change_nothing(hybrid, alone):
    with Server(hybrid, "--context", 320, "--step-tokens", 23, "--max-streams", 3) as small:
        with ThreadPoolExecutor(6) as threads:
            calls = [threads.submit(small.sample, PROMPT, LENGTH, str(i % 4)) for i in range(6)]
        for call in calls:
            assert_same_tokens(call.result().tokens, alone)


def test_a_preempted_stream_resumes(hybrid, plain, alone):
    count = BEYOND_BUFFERS + 100
    with Server(hybrid, "--context", 2048, "--max-streams", 1) as single:
        stalled = single.unread_stream(prompt=ids(PROMPT), max_tokens=count, sampling=SEEDED)
        first = next(stalled)
        assert_same_tokens(single.sample(PROMPT, LENGTH, "other").tokens, alone)
        resumed = Completion([first, *stalled])
        assert single.metric("preemptions_total") > 0
    assert_same_tokens(resumed.tokens, plain.sample(PROMPT, count, "long").tokens)


@pytest.mark.parametrize("model", [NemotronNvfp4(), Gemma4E4B()], ids=["mamba", "shared_kv"])
def test_decode_agrees_with_scoring(tmp_path, model):
    """A prompt that is not scored skips the layers that share KV, but for its last token."""
    write_checkpoint(tmp_path, model.tiny())
    with Server(tmp_path, "--context", 512, "--step-tokens", 64, "--max-streams", 2) as server:
        first, again = (server.sample(PROMPT, 20, "", logprobs=True) for _ in range(2))
        scored = server.api.Prefill(prompt=ids(PROMPT + first.tokens), logprobs=True).logprobs
    assert scored[-20:] == pytest.approx(first.logprobs, abs=1e-6 if EXACT else 0.25)
    assert again.last.usage.cached_tokens == 128
    assert_same_tokens(again.tokens, first.tokens)
