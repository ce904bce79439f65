"""The commands, as a user types them."""

import json
import math
import os
import re
import shutil
import subprocess

import pytest

from tests.e2e.harness import BINARY, CONTEXT, EXACT, assert_same_tokens, environment, ids, sheaf

COMMANDS = ["serve", "worker", "chat", "generate", "score", "bench", "inspect"]


def as_json(*arguments, **variables):
    return json.loads(sheaf(*arguments, "--json", **variables).stdout)


def test_help_and_version():
    assert re.fullmatch(r"sheaf \d+\.\d+\.\d+\n", sheaf("--version").stdout)
    overview = sheaf("--help").stdout
    for command in COMMANDS:
        assert f"  {command} " in overview
        assert f"Example:\n  sheaf {command} " in sheaf(command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("frobnicate", "not a command"),
        ("serve", "MODEL is missing"),
        ("serve m --json", "--json is not an option"),
        ("serve m --listen", "--listen needs a value"),
        ("serve m --listen 50051", "HOST:PORT"),
        ("serve m --max-streams 0", "--max-streams=0: expected a whole number from 1"),
        ("serve m --devices 0,cpu", "of one kind"),
        ("serve m --head int8", "auto, stored, refined"),
        ("serve m --kv int8", "full or fp8"),
        ("serve m --log-format xml", "text or json"),
        ("rank m", "--join is missing"),
        ("inspect m --gpu-memory 24", "24GB"),
        ("generate m", "TEXT or --prompt-ids"),
        ("generate m two words", '"words" is one argument too many'),
        ("generate m --prompt-ids 1,,2", "token ids"),
        ("generate m text --temperature nan", "expected a number"),
        ("generate --server 127.0.0.1:1 text --context 8", "not for --server"),
    ],
)
def test_bad_usage(arguments, words):
    assert words in sheaf(*arguments.split(), code=2).stderr


def test_failures_name_their_cause(model, server, tmp_path):
    def failure(*arguments):
        return sheaf(*arguments, code=1).stderr

    assert "--no-auth" in failure("serve", model, "--listen", "0.0.0.0:0")
    assert "--listen" in failure("serve", model, "--admin=127.0.0.1:0", "--listen", server.address)
    assert str(tmp_path) in failure("inspect", tmp_path)
    (tmp_path / "keys").write_text("tenant 0123456789abcdef\n")
    for target in f"--server={server.address}", f"--url=http://{server.address}":
        assert "one key" in failure("bench", target, "--api-key-file", tmp_path / "keys")
    assert "GPU" in failure("generate", model, "text", "--devices", 99)
    assert "vocabulary" in failure("generate", model, "--prompt-ids", "2,9999")
    assert "missing.txt" in failure("score", model, tmp_path / "missing.txt")
    assert "two tokens" in failure("score", model, "--prompt-ids", 2)
    assert "context" in failure("bench", "--server", server.address, "--prompt-tokens", CONTEXT)


def test_generate_alone_and_through_a_server(model, server):
    options = ["the rain", "--max-tokens", 20, "--seed", 5, "--top-k", 9, "--ignore-eos"]
    expected = server.decode(
        prompt={"text": "the rain"}, max_tokens=20, sampling={"seed": 5, "top_k": 9}
    )
    assert as_json("generate", "--server", server.address, *options) == {
        "tokens": expected.tokens,
        "text": expected.text,
        "finish_reason": "length",
        "seed": "5",
    }
    local = as_json("generate", model, *options)
    assert_same_tokens(local["tokens"], expected.tokens)
    printed = sheaf("generate", model, *options).stdout
    assert printed.splitlines() == (local["text"] + "\n").splitlines()


def test_flags_win_over_variables(model, server):
    variables = {"SHEAF_MAX_TOKENS": "3", "SHEAF_IGNORE_EOS": "1", "SHEAF_PORT": "tcp://x"}
    variables["SHEAF_SERVER"] = server.address
    assert len(as_json("generate", "text", **variables)["tokens"]) == 3
    assert len(as_json("generate", "text", "--max-tokens=4", **variables)["tokens"]) == 4
    assert "loading tiny" in sheaf("generate", model, "text", **variables).stderr
    assert "SHEAF_TOP_K=x" in sheaf("generate", model, "text", code=2, SHEAF_TOP_K="x").stderr


def test_a_checkpoint_without_a_tokenizer_takes_ids(model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    printed = sheaf("generate", bare, "--prompt-ids", "2,3", "--max-tokens", 3, "--ignore-eos")
    assert re.fullmatch(r"\d+,\d+,\d+\n", printed.stdout)
    assert "--prompt-ids" in sheaf("generate", bare, "text", code=1).stderr


def test_score(model, server):
    expected = server.api.Prefill(prompt=ids([2, 30, 40, 50]), logprobs=True).logprobs
    sessions = server.metric("sessions")
    for target in [[model], ["--server", server.address]]:
        scored = as_json("score", *target, "--prompt-ids", "2,30,40,50")
        assert scored["logprobs"] == pytest.approx(expected, abs=1e-6 if EXACT else 0.25)
        assert scored["perplexity"] == pytest.approx(math.exp(-sum(scored["logprobs"]) / 3))
    assert server.metric("sessions") == sessions


def test_keys_and_values_in_fp8(model):
    def kv_bytes(*options):
        found = re.findall(r"([\d.]+) (k?)B of KV", sheaf("inspect", model, *options).stdout)
        return [float(number) * (1000 if kilo else 1) for number, kilo in found]

    assert kv_bytes() and kv_bytes("--kv", "fp8") == pytest.approx(
        [size / 2 for size in kv_bytes()], rel=0.01
    )
    prompt = ["--prompt-ids", ",".join(str(2 + i * 7 % 90) for i in range(100))]
    full, fp8 = (as_json("score", model, *prompt, "--kv", kind) for kind in ["full", "fp8"])
    assert fp8["logprobs"] != full["logprobs"]
    assert fp8["perplexity"] == pytest.approx(full["perplexity"], rel=0.1)


def test_score_reads_files_as_people_save_them(model, tmp_path):
    (tmp_path / "clean").write_bytes(b"the rain\nin Spain\n")
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfthe rain\r\nin Spain\r")
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    (tmp_path / "long").write_bytes(b"Q" * CONTEXT)
    here = {"BUILD_WORKING_DIRECTORY": str(tmp_path)}
    assert as_json("score", model, "windows", **here) == as_json("score", model, "clean", **here)
    assert "UTF-8" in sheaf("score", model, "latin", code=1, **here).stderr
    assert f"{CONTEXT + 1} tokens" in sheaf("score", model, "long", code=1, **here).stderr


def test_bench(model, server):
    load = ["--streams", 3, "--requests", 5, "--prompt-tokens", 70, "--max-tokens", 20]
    for target in [[model, "--kv-tokens", 4096], ["--server", server.address]]:
        found = as_json("bench", *target, *load)
        assert (found["generated_tokens"], found["cached_tokens"]) == (100, 0)
        assert found["output_tokens_per_second"] == pytest.approx(100 / found["seconds"])
        assert 0 < found["first_token_ms"]["median"] <= found["first_token_ms"]["p99"]
        assert found["first_token_ms"]["p99"] <= 1000 * found["seconds"]
    repeated = sheaf("bench", "--server", server.address, *load, "--seed", found["seed"])
    assert re.search(rf"cached +{5 * 64} prompt tokens", repeated.stdout)


def test_bench_times_decoding_apart_from_prefill(server):
    load = ["--server", server.address, "--prompt-tokens", 65, "--max-tokens", 300, "--prefilled"]
    found = as_json("bench", *load, "--streams", 4)
    assert (found["generated_tokens"], found["cached_tokens"]) == (4 * 300, 4 * 64)
    assert found["decode_tokens_per_second"] > 0
    alone = as_json("bench", *load)
    assert alone["decode_tokens_per_second"] == pytest.approx(alone["stream_tokens_per_second"])


def test_bench_runs_agents_that_keep_their_sessions_only_with_a_host_tier(model):
    load = "--agents 6 --turns 3 --shared-tokens 64 --prompt-tokens 192 --turn-tokens 23"
    load = [model, *load.split(), "--max-tokens", 9, "--pause", 0.001, "--kv-tokens", 512]
    kept, lost = (as_json("bench", *load, "--host-kv", size) for size in ("50MB", "0"))
    assert (kept["requests"], kept["session_tokens"]) == (18, 64 + 192 + 3 * 32)
    assert kept["turns_per_second"] == pytest.approx(18 / kept["seconds"])
    # A reply's last token has no keys yet, so later turns also compute the page that it ends.
    assert kept["computed_tokens"] == 6 * (23 + 2 * (32 + 23))
    assert lost["computed_tokens"] > 2 * kept["computed_tokens"]
    assert "6 agents take 3 turns each" in sheaf("bench", *load, "--over-http").stdout


def test_bench_has_no_steady_rate_for_streams_that_never_run_together(model):
    load = ["--streams", 3, "--requests", 3, "--prompt-tokens", 500, "--max-tokens", 8]
    assert as_json("bench", model, "--max-streams", 1, *load)["decode_tokens_per_second"] is None


def test_bench_spreads_arrivals_over_its_duration(server):
    load = ["--rate", 200, "--duration", 0.5, "--prompt-tokens", 40, "--max-tokens", 2]
    found = as_json("bench", "--server", server.address, *load, "--seed", 1)
    assert (found["requests"], found["generated_tokens"], found["cached_tokens"]) == (100, 200, 0)
    assert found["seconds"] > 0.35  # three deviations short of 99 gaps


def test_bench_brackets_the_highest_rate(model):
    narrow = [model, "--max-streams", 1, "--max-queue", 8, "--prompt-tokens", 200]
    found = as_json("bench", *narrow, "--first-token-ms", 60_000, "--duration", 0.1)
    met, missed = ([t["rate"] for t in found["trials"] if t["met"] == way] for way in (True, False))
    assert found["rate"] == max(met) < min(missed)
    assert round(min(missed) / max(met), 6) <= 1.1  # JSON holds nine digits of each.
    assert not any(trial["cached_tokens"] for trial in found["trials"])


def test_http_streams_may_outnumber_the_soft_limit_on_files(model):
    load = "--over-http --streams 100 --requests 100 --prompt-tokens 2 --max-tokens 2 --json"
    limited = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", BINARY, "bench", model]
    printed = subprocess.check_output([*limited, *load.split()], env=environment())
    assert json.loads(printed)["generated_tokens"] == 200


def test_bench_refuses_what_it_cannot_measure(server):
    def refusal(options, code):
        return sheaf("bench", "--server", server.address, *options.split(), code=code).stderr

    assert "not for a rate" in refusal("--rate 5 --streams 2", 2)
    assert "needs --first-token-ms" in refusal("--between-tokens-ms 5", 2)
    assert "a load of its own" in refusal("--agents 2 --streams 2", 2)
    assert "need --agents" in refusal("--turns 2", 2)
    assert "more than the context" in refusal("--agents 2 --turns 100", 1)
    assert "above 0" in refusal("--rate 0", 2)
    hopeless = "--first-token-ms 1 --rate 1 --duration 1 --prompt-tokens 4000 --max-tokens 1"
    assert "even a lone call" in refusal(hopeless, 1)


def test_inspect(model):
    printed = sheaf("inspect", model, "--gpu-memory", "2GB").stdout
    assert "gemma4: 3 layers" in printed and "8 experts of width 64, 3 for each token" in printed
    # Three layers of eight experts, each three matrices of 96 by 64.
    assert re.search(r"^experts +442 k .* NVFP4 \(e2m1", printed, re.M)
    assert f"holds a context of {CONTEXT} tokens" in printed
    assert "holds a context of 0 tokens" in sheaf("inspect", model, "--gpu-memory=0.1MB").stdout


def test_inspect_plans_kernels_by_the_size_of_a_step(model):
    if os.environ.get("SHEAF_WITHOUT_CUDA"):
        assert "no CUDA" in sheaf("inspect", model, "--plan", code=1).stderr
        return
    products = sheaf("inspect", model, "--plan").stdout.split("\n\n")

    def kernels(role):
        listed = next(product for product in products if product.startswith(role))
        return dict(re.findall(r"^ *(\d+): ([a-zA-Z ]*[a-z])", listed, re.M))

    assert kernels("experts' down, 96 x 64; e2m1").items() >= {("1", "stream"), ("8192", "tiled")}
    assert kernels("q, k and v").items() >= {("1", "stream"), ("8192", "cuBLASLt")}
    assert kernels("router").items() >= {("1", "fused"), ("64", "stream")}
