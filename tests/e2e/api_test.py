"""Each call of sheaf.v1.Inference, and the rules of sessions."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.e2e.harness import (
    BEYOND_BUFFERS,
    CONTEXT,
    END_TOKENS,
    EXACT,
    GREEDY,
    VOCABULARY,
    Completion,
    Server,
    assert_same_tokens,
    ids,
    random_ids,
    refused,
)

TOLERANCE = 1e-6 if EXACT else 0.25


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def test_list_models(server):
    (served,) = server.api.ListModels().models
    assert served.name == "tiny" and len(served.fingerprint) == 32
    assert (served.vocabulary_size, served.context_length) == (VOCABULARY, CONTEXT)


def test_tokenize(server, tokenizer):
    text = "the rain in Spain, é 日本"
    assert server.api.Tokenize(text=text).ids == tokenizer.encode(text).ids


def test_decode_reports_its_progress(server):
    made = server.decode(prompt=ids(random_ids(20, 1)), max_tokens=30)
    assert len(made.tokens) == 30 and made.reason == "LENGTH" and not made.logprobs
    assert made.last.length == 50
    assert (made.last.usage.prompt_tokens, made.last.usage.completion_tokens) == (20, 30)


def test_decode_agrees_with_scoring(server):
    prompt = random_ids(70, 2)
    made = server.decode(prompt=ids(prompt), max_tokens=60, logprobs=True, sampling={"seed": 3})
    scored = server.api.Prefill(prompt=ids(prompt + made.tokens), logprobs=True)
    assert len(scored.logprobs) == 129 and scored.cached_tokens == 0
    assert scored.logprobs[69:] == pytest.approx(made.logprobs, abs=TOLERANCE)


@pytest.mark.parametrize("length", [31, 32, 320, 333])
def test_decode_after_prefill_computes_only_the_last_page(server, length):
    prompt = random_ids(length, length)
    cold = server.decode(prompt=ids(prompt), max_tokens=20)
    assert cold.last.usage.cached_tokens == 0
    session = server.api.Prefill(prompt=ids(prompt))
    warm = server.decode(session_id=session.session_id, max_tokens=20)
    assert warm.last.usage.cached_tokens == (length - 1) // 32 * 32
    assert_same_tokens(warm.tokens, cold.tokens)


def test_a_session_appends_and_cuts(server):
    first, second = random_ids(100, 4), random_ids(10, 5)
    key = server.api.Prefill(prompt=ids(first)).session_id
    made = server.decode(session_id=key, max_tokens=40).tokens
    grown = server.api.Prefill(session_id=key, prompt=ids(second), logprobs=True)
    assert (grown.session_id, grown.length, grown.cached_tokens) == (key, 150, 128)
    whole = server.api.Prefill(prompt=ids(first + made + second), logprobs=True)
    assert grown.logprobs == pytest.approx(whole.logprobs[-10:], abs=TOLERANCE)

    with refused("OUT_OF_RANGE", "offset"):
        server.decode(session_id=key, offset=151)
    again = server.decode(session_id=key, offset=110, max_tokens=30)
    assert again.last.length == 140
    assert_same_tokens(again.tokens, made[10:])


def test_release_is_idempotent(server):
    key = server.api.Prefill(prompt=ids([2, 3])).session_id
    server.api.Release(session_id=key)
    server.api.Release(session_id=key)
    with refused("NOT_FOUND"):
        server.decode(session_id=key)


def test_a_newer_call_aborts_the_running_one(server):
    key = server.api.Prefill(prompt=ids([2, 3])).session_id
    older = server.unread_stream(session_id=key)
    next(older)
    assert server.decode(session_id=key, offset=2, max_tokens=3).last.length == 5
    with refused("ABORTED"):
        list(older)


def test_text_in_and_out(server, tokenizer):
    made = server.decode(prompt={"text": "the rain"}, max_tokens=1)
    assert made.last.usage.prompt_tokens == len(tokenizer.encode("the rain").ids)
    completions = (
        server.decode(prompt={"text": "the rain"}, max_tokens=3, sampling={"seed": seed})
        for seed in range(500)
    )
    # Ids from 260 on are letters; those below are raw bytes, which seldom make UTF-8.
    made = next(each for each in completions if min(each.tokens) >= 260)
    assert made.text == tokenizer.decode(made.tokens)


def test_a_stop_string_trims_only_the_text(server):
    request = {"prompt": {"text": "the rain"}, "max_tokens": 200, "sampling": {"seed": 6}}
    whole = server.decode(**request)
    pieces = (whole.text[at : at + 3] for at in range(20, len(whole.text)))
    stop = next(piece for piece in pieces if piece.isascii() and piece.isalpha())
    made = server.decode(**request, stop=["never seen", stop])
    assert made.reason == "STOP" and made.text == whole.text[: whole.text.index(stop)]
    assert made.tokens == whole.tokens[: len(made.tokens)] and len(made.tokens) < 200


def test_an_end_token_ends_the_stream(server):
    request = {"prompt": ids([2, 3]), "sampling": {"seed": 7, "temperature": 50, "top_k": 0}}
    made = server.decode(**request, ignore_eos=False)
    assert made.reason == "EOS" and made.tokens[-1] in END_TOKENS
    assert not END_TOKENS & set(made.tokens[:-1])
    assert server.decode(**request, max_tokens=len(made.tokens) + 5).tokens[:-5] == made.tokens


def test_a_seed_repeats_a_stream(server):
    request = {"prompt": ids([2, 3]), "max_tokens": 40}
    first, second = (server.decode(**request, sampling={}) for _ in range(2))
    assert first.tokens != second.tokens
    seed = first.replies[0].seed
    assert server.decode(**request, sampling={"seed": seed}).tokens == first.tokens


@pytest.mark.parametrize("rule", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}])
def test_the_narrowest_filters_are_greedy(server, rule):
    request = {"prompt": ids([2, 3]), "max_tokens": 20}
    assert server.decode(**request, sampling=rule).tokens == server.decode(**request).tokens


def test_a_penalty_covers_the_prompt_and_the_output(server):
    prompt = list(range(0, VOCABULARY, 4))
    rules = {**GREEDY, "repetition_penalty": 1e9}
    made = server.decode(prompt=ids(prompt), max_tokens=40, sampling=rules).tokens
    assert len(set(prompt + made)) == len(prompt) + 40


BAD_REQUESTS = [
    ({"prompt": None}, "INVALID_ARGUMENT", "empty"),
    ({"prompt": ids([])}, "INVALID_ARGUMENT", "empty"),
    ({"prompt": ids([2, VOCABULARY])}, "INVALID_ARGUMENT", "vocabulary"),
    ({"prompt": ids([-1])}, "INVALID_ARGUMENT", "vocabulary"),
    ({"prompt": ids([2] * (CONTEXT + 1))}, "OUT_OF_RANGE", "context"),
    ({"sampling": {"temperature": math.nan}}, "INVALID_ARGUMENT", "temperature"),
    ({"sampling": {"temperature": -1}}, "INVALID_ARGUMENT", "temperature"),
    ({"sampling": {"top_k": -1}}, "INVALID_ARGUMENT", "top_k"),
    ({"sampling": {"top_p": -1}}, "INVALID_ARGUMENT", "top_p"),
    ({"sampling": {"repetition_penalty": math.inf}}, "INVALID_ARGUMENT", "repetition_penalty"),
    ({"stop": [""]}, "INVALID_ARGUMENT", "stop"),
    ({"session_id": "nobody's"}, "NOT_FOUND", "session"),
    ({"model": "another"}, "NOT_FOUND", "model"),
    ({"offset": 1}, "OUT_OF_RANGE", "offset"),
]


def test_bad_requests_harm_no_other_stream(server):
    expected = Completion(server.unread_stream(max_tokens=BEYOND_BUFFERS)).tokens
    bystander = server.unread_stream(max_tokens=BEYOND_BUFFERS)
    for fields, code, words in BAD_REQUESTS:
        with refused(code, words):
            server.decode(**{"prompt": ids([2, 3]), **fields})
    assert Completion(bystander).tokens == expected


def test_a_worker_takes_only_token_ids(model, server):
    request = {"prompt": ids([2, 3]), "max_tokens": 20}
    with Server(model, "--name", "bare", "--context", 22, command="worker") as worker:
        assert worker.api.ListModels().models[0].name == "bare"
        made = worker.decode(prompt=ids([2, 3]))
        assert made.reason == "LENGTH" and made.text == ""
        assert_same_tokens(made.tokens, server.decode(**request).tokens)
        with refused("FAILED_PRECONDITION", "tokenizer"):
            worker.decode(prompt={"text": "the rain"})


def test_health_and_the_admin_port(server):
    assert server.health() == "SERVING"
    assert [server.get(path)[0] for path in ["/livez", "/readyz", "/other"]] == [200, 200, 404]
    counters = ["prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"]
    server.wait_until_idle()
    prompts, generated, firsts = map(server.metric, counters)
    server.decode(prompt=ids([2, 3]), max_tokens=5)
    server.wait_until_idle()
    assert [server.metric(name) for name in counters] == [prompts + 2, generated + 5, firsts + 1]


@pytest.mark.parametrize("program", ["generate", "grpcurl"])
def test_the_printed_calls_work_when_pasted(server, program):
    path = f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}"
    if program == "grpcurl" and not shutil.which(program, path=path):
        pytest.skip("grpcurl is not installed")
    (line,) = (line for line in server.log().splitlines() if f" {program} " in line)
    before = server.metric("generated_tokens_total")
    output = subprocess.check_output(line, shell=True, env={"PATH": path}, text=True)
    assert output and server.metric("generated_tokens_total") > before


def test_stop_token_ids_end_a_call_even_past_end_tokens(server):
    prompt = ids(random_ids(20, 31))
    usual = server.decode(prompt=prompt, max_tokens=12).tokens
    made = server.decode(prompt=prompt, max_tokens=12, stop_token_ids=[usual[5]])
    assert made.reason == "EOS" and made.tokens[-1] == usual[5]
    assert_same_tokens(made.tokens, usual[: usual.index(usual[5]) + 1])


@pytest.mark.parametrize("ending", [min(END_TOKENS), 7])
def test_min_tokens_holds_back_an_ending_and_counts_from_generated_from(server, ending):
    eager = {"sampling": {**GREEDY, "logit_bias": {ending: 100}}, "ignore_eos": False}
    asked = {**eager, "stop_token_ids": [7], "min_tokens": 5, "max_tokens": 9}
    made = server.decode(prompt=ids([2, 3]), **asked)
    assert len(made.tokens) == 6 and made.tokens[-1] == ending and made.reason == "EOS"
    resumed = server.decode(prompt=ids([2, 3, *made.tokens[:3]]), generated_from=2, **asked)
    assert len(resumed.tokens) == 3 and resumed.tokens[-1] == ending


def test_only_equal_salts_share_a_prefix(server):
    prompt = ids(random_ids(100, "salt"))
    assert server.api.Prefill(prompt=prompt, cache_salt="a").cached_tokens == 0
    for salt, cached in ("a", 96), ("b", 0), ("", 0), ("b", 96):
        made = server.decode(prompt=prompt, max_tokens=1, cache_salt=salt)
        assert made.last.usage.cached_tokens == cached


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 3},
        {"stop_token_ids": [VOCABULARY]},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [1] * 1025},
        {"cache_salt": "s" * 1025},
    ],
)
def test_a_bad_ending_or_salt_is_refused_by_name(server, fields):
    with refused("INVALID_ARGUMENT", *fields):
        server.decode(prompt=ids([2, 3]), max_tokens=2, **fields)
