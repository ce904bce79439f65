"""With any drafter, a server answers as it does without one, and in fewer steps."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.drafters.planted import KINDS, WRITERS, write_pair
from tests.e2e.harness import (
    DEVICE,
    EXACT,
    PATIENCE,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    sheaf,
    wait_for,
)
from tests.hub.mock_hub import REPO, MockHub
from tests.ranks.joining import Cluster

CONTEXT = 256
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1}
PENALTIES = {"repetition_penalty": 1.02, "presence_penalty": 0.2, "frequency_penalty": 0.1}
REQUESTS = {
    "greedy": {"sampling": {"temperature": 0}},
    "plain": {},
    "top-k": {"sampling": {"top_k": 40}},
    "top-p": {"sampling": {"top_p": 0.97}},
    "min-p": {"sampling": {"min_p": 1e-4}},
    "penalties": {"sampling": PENALTIES},
    "biases": {"sampling": {"logit_bias": dict.fromkeys(range(200, 210), 3)}},
    "logprobs": {"logprobs": True, "top_logprobs": 3},
    "min_tokens": {"min_tokens": 37, "sampling": {"logit_bias": {1: 30}}, "ignore_eos": False},
    "grammar": {"constraint": {"regex": "a{12}[b-d]{25}0{19}"}, "ignore_eos": False},
    "the context's end": {"prompt": ids(random_ids(CONTEXT - 43, 1)), "max_tokens": 43},
}


def request(name, seed=1, **more):
    fields = {"prompt": ids(random_ids(70, seed)), "max_tokens": 60} | REQUESTS[name] | more
    return fields | {"sampling": PLAIN | {"seed": seed} | fields.get("sampling", {})}


def answer(server, fields):
    made = server.decode(**fields)
    tops = [(t, p) for r in made.replies for t, p in zip(r.top_tokens, r.top_logprobs, strict=True)]
    return made.tokens, made.logprobs, tops, made.text, made.reason


def assert_same(actual, expected):
    """On a GPU, rounding varies with the rows of a step."""
    assert actual == expected if EXACT else actual[0][:3] == expected[0][:3]


def serve(target, draft, *options):
    return Server(target, "--draft", draft, "--context", CONTEXT, *options, OMP_NUM_THREADS="1")


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def plain(pair):
    with serve(pair[0], "none") as server:
        yield server
        assert server.metric("draft_tokens_total") == 0


@pytest.fixture(scope="module")
def drafting(pair):
    with serve(*pair, "--head", "refined", "--step-tokens", 48) as server:
        yield server
        server.wait_until_idle()


def test_each_feature_gives_the_same_reply(plain, drafting):
    for name in REQUESTS:
        before = drafting.metric("draft_accepted_tokens_total")
        assert_same(answer(drafting, request(name)), answer(plain, request(name)))
        drafting.wait_until_idle()
        assert drafting.metric("draft_accepted_tokens_total") > before, name
    assert drafting.metric("head_refined_steps_total")


def test_a_planted_drafter_gains_over_two_tokens_a_step(drafting):
    before = drafting.metric("draft_accepted_tokens_total")
    tokens = sum(
        len(drafting.decode(**request("top-p", seed, max_tokens=150)).tokens) for seed in range(2)
    )
    drafting.wait_until_idle()
    gain = tokens / (tokens - drafting.metric("draft_accepted_tokens_total") + before)
    print(f"gain {gain:.2f}")
    assert gain > 2


def test_a_lone_seeded_call_repeats_exactly(drafting):
    first, second = (request("logprobs", cache_salt=salt) for salt in "ab")
    assert answer(drafting, first) == answer(drafting, second)


def test_a_cached_prefix_of_accepted_drafts_gives_the_same_reply(plain, drafting):
    first = request("greedy", prompt=ids(random_ids(120, 7)))
    longer = ids([*random_ids(120, 7), *drafting.decode(**first).tokens, 9])
    second = request("logprobs", prompt=longer)
    assert drafting.decode(**second | {"max_tokens": 1}).last.usage.cached_tokens
    assert_same(answer(drafting, second), answer(plain, second))


@pytest.mark.skipif(not EXACT, reason="the reply must be known beforehand")
def test_a_run_of_drafts_ends_at_its_stop_or_its_length(plain, drafting):
    letters = request("grammar", constraint={"regex": "a{40}b{9}"})
    for length in range(21, 24):
        for more in (
            {"stop": ["a" * 22]},
            {"stop": ["a" * 22], "max_tokens": length},
            {"max_tokens": length},
        ):
            assert answer(drafting, letters | more) == answer(plain, letters | more)


def test_a_preempted_stream_resumes_with_drafts(pair, plain):
    """A stream that is not read gives its slot to another."""
    fields = request("logprobs", max_tokens=CONTEXT - 70, top_logprobs=20)
    with serve(*pair, "--max-streams", 1) as single:
        stalled = single.unread_stream(**fields)
        first = next(stalled)
        single.decode(**request("plain", 2, max_tokens=1))
        accepted = single.metric("draft_accepted_tokens_total")
        assert_same_tokens(Completion([first, *stalled]).tokens, plain.decode(**fields).tokens)
        assert single.metric("preemptions_total")
        assert single.metric("draft_accepted_tokens_total") > accepted


@pytest.mark.parametrize("kind", ["assistant", "dflash", "mtp"])
def test_ranks_draft_together(tmp_path, kind):
    """Ranks split the assistant by its heads. Each runs the whole of these other drafters."""
    pair = write_pair(tmp_path, kind)
    ranks = ["--devices", f"{DEVICE},{DEVICE}", "--rank-timeout", 60]
    with serve(pair[0], "none", *ranks) as plain, serve(*pair, *ranks) as drafting:
        for name in ("top-p", "penalties", "grammar"):
            assert_same(answer(drafting, request(name)), answer(plain, request(name)))
        assert drafting.metric("draft_accepted_tokens_total") > 30


def test_only_a_local_bench_forces_a_gain(tmp_path):
    pair = write_pair(tmp_path, "assistant")
    bench = ["bench", "--prompt-tokens", 20, "--max-tokens", 200, "--requests", 2, "--forced-gain"]
    local = [pair[0], "--draft", pair[1], "--context", CONTEXT]
    local += ["--draft-tokens", 4, "--max-streams", 2]
    assert 2.3 < json.loads(sheaf(*bench, 2.5, *local, "--json").stdout)["gain"] < 2.7
    assert "from 1 to 5" in sheaf(*bench, 6, *local, code=1).stderr
    assert "needs MODEL" in sheaf(*bench, 2, "--server", "127.0.0.1:1", code=2).stderr
    assert "not an option" in sheaf("serve", pair[0], "--forced-gain", 2, code=2).stderr


def test_a_grammar_starts_where_reasoning_ends_within_a_run(tmp_path):
    """The penalty lets the end of the reasoning overtake "a", as the drafter foresees."""
    from tests.chat.toy import TAGGED, TOKENS, write_toy  # Only this test needs its clients.

    target, drafter = write_pair(tmp_path, "assistant")
    shutil.copy(write_toy(tmp_path / "toy") / "tokenizer.json", target)
    (target / "tokenizer_config.json").unlink()
    (target / "chat_template.jinja").write_text(
        "{% set enable_thinking = true %}" + Path(TAGGED).read_text()
    )
    chat = {"chat": {"messages": [{"role": "user", "content": "Hi"}], "regex": r"\{a{9}\}"}}
    with serve(target, "none") as plain, serve(target, drafter) as drafting:
        for lead in range(10, 20, 2):
            biases = {TOKENS.index("a"): 100, TOKENS.index("</think>"): 100 - lead}
            fields = request("plain", prompt=chat, ignore_eos=False)
            fields["sampling"] |= {"logit_bias": biases, "frequency_penalty": 2}
            made = answer(drafting, fields)
            assert made[3] == "{aaaaaaaaa}" and made[0].index(TOKENS.index("</think>")) > 4
            assert_same(made, answer(plain, fields))
        assert drafting.metric("draft_accepted_tokens_total") > 25


def test_a_drafter_is_downloaded_as_a_model_is(tmp_path):
    target, drafter = write_pair(tmp_path, "eagle3")
    with contextlib.closing(MockHub()) as hub:
        hub.publish({path.name: path.read_bytes() for path in drafter.iterdir()})
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "no_proxy": "*"}
        with Server(target, "--draft", REPO, "--context", CONTEXT, **variables) as server:
            server.decode(**request("greedy"))
            assert wait_for(lambda: server.metric("draft_accepted_tokens_total"))
            assert "warning" not in server.log()


def test_a_rank_with_another_drafter_is_named(tmp_path):
    target, drafter = write_pair(tmp_path, "dflash")
    with Cluster(target, tmp_path, "--draft", drafter, "--context", CONTEXT) as cluster:
        cluster.server.expected_exit = 1
        assert (
            "rank 1 needs the same --draft" in cluster.join(target).communicate(timeout=PATIENCE)[1]
        )
        cluster.server.process.wait(PATIENCE)


MISFITS = {
    "assistant": [
        {"backbone_hidden_size": 64},
        {"text_config": {"vocab_size": 500}},
        {"text_config": {"sliding_window": 32}},
        {"text_config": {"num_key_value_heads": 4}},
        {"text_config": {"rope_parameters": {"rope_theta": 5.0}}},
    ],
    "dflash": [
        {"hidden_size": 64},
        {"vocab_size": 500},
        {"num_target_layers": 30},
        {"dflash_config": {"target_layer_ids": [1, 3]}},
        {"dflash_config": {"mask_token_id": 512}},
    ],
    "eagle3": [
        {"hidden_size": 64},
        {"num_hidden_layers": 2},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 9]}},
    ],
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_drafter_that_does_not_fit_is_refused_by_its_key(tmp_path, kind):
    target, drafter = write_pair(tmp_path, kind)
    changed = shutil.copytree(drafter, tmp_path / "changed")
    generate = ["generate", target, "--prompt-ids", "2,3", "--draft"]
    for change in MISFITS[kind]:
        config = json.loads((drafter / "config.json").read_text())
        ((key, value),) = change.items()
        config[key] = config[key] | value if isinstance(value, dict) else value
        (changed / "config.json").write_text(json.dumps(config))
        named = next(iter(value)) if isinstance(value, dict) else key
        assert f"config.json: {named} " in sheaf(*generate, changed, code=1).stderr
    assert "no supported drafter" in sheaf(*generate, target, code=1).stderr


def test_the_assistant_fits_a_target_whose_rotation_came_from_gguf(tmp_path):
    """llama.cpp's converter gives the dimensions that RoPE leaves alone a divisor of 1e30."""
    target, drafter = write_pair(tmp_path, "assistant")
    config = json.loads((target / "config.json").read_text())
    pairs = config["text_config"]["global_head_dim"] // 2
    divisors = [1 if 4 * i < pairs else 1e30 for i in range(pairs)]
    rotation = {"rope_theta": 1e6, "frequency_divisors": divisors}
    config["text_config"]["rope_parameters"]["full_attention"] = rotation
    (target / "config.json").write_text(json.dumps(config))
    generate = ["generate", target, "--prompt-ids", "2,3", "--temperature", 0, "--max-tokens", 9]
    assert sheaf(*generate, "--draft", drafter).stdout == sheaf(*generate, "--draft", "none").stdout
