"""Several ranks, and experts in host memory, against one rank that holds everything."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from tests.e2e.harness import DEVICE, EXACT, Server, ids, random_ids, sheaf
from tests.oracle.tiny import write_tiny_gemma4
from tools.synthetic.gemma4 import TINY

FAMILIES = ["gemma4_nvfp4", "mixtral", "qwen3_moe", "qwen3_moe_mixed", "granite_moe", "gpt_oss"]
FAMILIES += ["qwen3_5_moe", "nemotron_h_latent", "gemma4_shared", "glm4_moe", "minimax_m2"]
LATENT = ["deepseek_v3_plain_queries", "deepseek_v32", "kimi_k25", "glm4_moe_lite", "glm_moe_dsa"]
RANKS = [2, 3, 4] if EXACT else [2, 4]
# Ranks on one GPU take turns, at milliseconds each, so it gets many short replies at once.
PROMPT_COUNT, LENGTH = (1, 24) if EXACT else (16, 4)
TOKENS = random_ids(100, seed=1)
TEXT = ",".join(map(str, TOKENS))
SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 7}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gemma4_nvfp4":
        return write_tiny_gemma4(folder, tokenizer=False)
    from tests.oracle.families import write_family  # Importing transformers takes seconds.

    return write_family(folder, request.param)


def run(command, model, ranks, options=""):
    devices = ",".join([DEVICE] * ranks)
    common = ["--devices", devices, "--prompt-ids", TEXT, "--json", "--rank-timeout", 60]
    return json.loads(sheaf(command, model, *common, *options.split()).stdout)


def generate(model, ranks):
    """The greedy replies to all the prompts, and the seeded ones."""
    options = ["--devices", ",".join([DEVICE] * ranks), "--rank-timeout", 60]
    options += ["--max-streams", PROMPT_COUNT, "--kv-tokens", 256 * PROMPT_COUNT]
    prompts = [ids(random_ids(100, seed)) for seed in range(1, 1 + PROMPT_COUNT)]
    with Server(model, *options, command="worker") as server, ThreadPoolExecutor(16) as threads:

        def replies(sampling):
            fields = {"sampling": sampling, "max_tokens": LENGTH, "logprobs": True}
            return [*threads.map(lambda prompt: server.decode(prompt=prompt, **fields), prompts)]

        return replies({"temperature": 0}), replies(SEEDED)


@cache
def usual_error(model):
    """The median error that rounding to BF16 gives a log-probability of the text."""
    import torch

    from tests.oracle.reference import logprobs

    return (logprobs(model, TOKENS, torch.bfloat16) - logprobs(model, TOKENS)).abs().median().item()


def assert_match_to_rounding(model, shared, alone):
    """On a GPU, rounding tips a few tokens' routing, and much of what an indexer keeps."""
    errors = [abs(a - b) for a, b in zip(alone, shared, strict=True)]
    if EXACT:
        assert max(errors) < 1e-4
        return
    print(f"a median of {statistics.median(errors):.2g}, and for BF16 {usual_error(model):.2g}")
    assert statistics.median(errors) < max(0.03, usual_error(model))


def assert_replies_match(model, shared, alone):
    """A GPU's rounding tips a near tie in some replies, and all that follows then differs.

    In BF16, transformers keeps at least 12 of its 16 greedy replies, or with an indexer 3 or 4.
    """
    has_indexer = "index_topk" in (model / "config.json").read_text()
    least = PROMPT_COUNT if EXACT else PROMPT_COUNT / (4 if has_indexer else 2)
    for of_ranks, of_one in zip(shared, alone, strict=True):
        same = [i for i in range(PROMPT_COUNT) if of_ranks[i].tokens == of_one[i].tokens]
        print(f"{len(same)} of {PROMPT_COUNT} replies are equal")
        assert len(same) >= least
        assert_match_to_rounding(
            model,
            [logprob for i in same for logprob in of_ranks[i].logprobs],
            [logprob for i in same for logprob in of_one[i].logprobs],
        )


def test_logprobs_match_to_rounding(model):
    alone = run("score", model, 1)["logprobs"]
    for ranks in RANKS:
        assert_match_to_rounding(model, run("score", model, ranks)["logprobs"], alone)


@pytest.mark.skipif(not EXACT, reason="needs only a CPU")
@pytest.mark.parametrize("model", ["glm4_moe", "minimax_m2"], indirect=True)
def test_eight_ranks_match_to_rounding(model):
    """Each has one query head and one expert, and four of them have the same keys."""
    alone, shared = (run("score", model, ranks)["logprobs"] for ranks in (1, 8))
    assert shared == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("model", LATENT, indirect=True)
def test_a_split_latent_cache_matches_to_rounding(model):
    """The text is longer than the indexers' top-k. Neither 3 ranks nor 8 divide the heads."""
    alone = run("score", model, 1)["logprobs"]
    for ranks in [2, 3, 8] if EXACT else [2]:
        assert_match_to_rounding(model, run("score", model, ranks)["logprobs"], alone)
    assert_replies_match(model, generate(model, 2), generate(model, 1))


def test_replies_match(model):
    """Four ranks take minutes to reply on one GPU, so there only the first family has them."""
    alone = generate(model, 1)
    for ranks in RANKS if EXACT or model.name.startswith(FAMILIES[0]) else RANKS[:1]:
        assert_replies_match(model, generate(model, ranks), alone)


def test_bench_times_the_collectives_of_a_step(tmp_path):
    model = write_tiny_gemma4(tmp_path, tokenizer=False)
    load = "--prompt-tokens 4 --max-tokens 2 --requests 1 --kv-tokens 2048 --rank-timeout 60 --json"
    alone, shared = (
        json.loads(sheaf("bench", model, "--devices", devices, *load.split()).stdout)
        for devices in [DEVICE, f"{DEVICE},{DEVICE}"]
    )
    assert "collectives" not in alone
    # One after the embedding, two in each layer and two for the sample.
    assert shared["collectives"]["calls"] == 1 + 2 * TINY.num_hidden_layers + 2
    assert shared["collectives"]["ms"] > 0


@pytest.mark.skipif(EXACT, reason="needs a GPU")
@pytest.mark.parametrize("ranks", [1, 2])
def test_experts_in_host_memory_change_nothing(tmp_path, ranks):
    model = write_tiny_gemma4(tmp_path, tokenizer=False)
    half = f"--expert-memory {0.18 / ranks}MB"
    for options in ["", "--step-tokens 1"] if ranks == 1 else [""]:
        assert run("score", model, ranks, f"{options} {half}") == run(
            "score", model, ranks, options
        )


def test_too_little_expert_memory_is_refused(tmp_path):
    model = write_tiny_gemma4(tmp_path, tokenizer=False)
    refusal = sheaf("score", model, "--prompt-ids", TEXT, "--expert-memory", "0.01MB", code=1)
    assert ("only a GPU" if EXACT else "one step may need") in refusal.stderr
