"""The measuring scripts run from end to end, on tiny models."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.e2e.harness import BINARY, environment
from tools.contention import KINDS
from tools.measure.features import FEATURES
from tools.measure.references import floor_stages
from tools.synthetic.models import MODELS

SMALL_CACHE = "--serve=--kv-tokens 1024 --host-kv 30MB"


def script(name, *arguments, code=0, **options):
    command = [sys.executable, f"tools/{name}.py", *map(str, arguments)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done.stdout


def benchmark(folder, *arguments, code=0):
    printed = script("benchmark", folder, "--tiny", "--sheaf", BINARY, *arguments, code=code)
    return {line["row"]: line for line in map(json.loads, printed.splitlines())}


def test_the_benchmark_forces_the_gain_of_a_drafter(tmp_path):
    rows = benchmark(tmp_path, "gemma-4-26b-nvfp4:drafts-1-stream", "--gains=2", "--discard")
    assert list(rows) == ["checkpoint", "drafts-1-stream"] and rows["drafts-1-stream"]["gain"] == 2
    assert not list(tmp_path.iterdir())


def test_the_benchmark_measures_each_kind_of_load(tmp_path):
    loads = ["1-stream", "8-streams", "prefill", "second-turn", "beside-32k", "skewed"]
    loads += ["behind-100k", "full-context"]
    rows = benchmark(tmp_path, f"gemma-4-26b-nvfp4:first-calls,{','.join(loads)}", "--discard")
    assert list(rows) == ["checkpoint", "server", "first-calls", *loads]
    assert len(rows.pop("first-calls")["extra_ms"]) == 12  # which noise can make negative
    assert all(row["figure"] > 0 for row in rows.values())
    assert rows["prefill"]["cached_tokens"] == 0
    assert rows["second-turn"]["first"]["cached"] == 0 < rows["second-turn"]["second"]["cached"]
    assert not any(tmp_path.iterdir())


def test_the_benchmark_makes_sessions_come_back_from_the_host_tier(tmp_path):
    rows = benchmark(tmp_path, "gemma-4-26b-nvfp4:evicted-100k,agents", "--serve=--host-kv 200MB")
    assert rows["evicted-100k"]["evicted"]["loaded_gb"] > 0
    kept, lost = (rows["agents"][run] for run in ("with", "without"))
    assert kept["computed_tokens"] / kept["requests"] < lost["computed_tokens"] / lost["requests"]


def test_a_failed_row_leaves_the_others(tmp_path):
    rows = benchmark(tmp_path, "qwen3-30b-gguf:prefill,1-stream", "--serve=--context 200", code=1)
    assert "more than the context" in rows["prefill"]["error"] and rows["1-stream"]["figure"] > 0


def test_a_floor_has_the_bytes_that_a_step_reads():
    """Qwen3-30B-A3B, worked out from its config at 4.5 and 6.5625 bits a weight."""
    head, stages = floor_stages(MODELS["qwen3-30b-gguf"], 1024)
    q4, q6 = 4.5 / 8e6, 6.5625 / 8e6
    mixed = (q4 + q6) / 2  # 24 of the 48 layers have Q6_K there
    qkv, experts = 2048 * (4608 * q4 + 512 * mixed), 8 * 768 * 2048
    kv, output, router = 1024 * 2048 / 1e6, 4096 * 2048 * q4, 128 * 2048 * 4 / 1e6
    assert head == pytest.approx(151936 * 2048 * q6)
    assert stages == pytest.approx([qkv, kv, output, router, -2 * experts * q4, experts * mixed])

    # Each of two streams takes 8 of 128 experts, so they share half an expert on average.
    _, pair = floor_stages(MODELS["qwen3-30b-gguf"], 1024, 2)
    assert [pair[1], pair[-1]] == pytest.approx([2 * kv, 15.5 / 8 * experts * mixed])


def test_a_ranks_floor_has_its_share_of_latent_attention():
    """GLM-5 on 8 ranks at 100,000 tokens, worked out from its config. Attention is BF16."""
    _, stages = floor_stages(MODELS["glm-5-nvfp4"], 100_000, ranks=8)
    whole = 6144 * (2048 + 576 + 128 + 32) + 2048 * 32 * 128
    split = 64 * (2048 * 256 + 512 * (192 + 256))
    cache, output = 2048 * 576 + 100_000 * 128, 64 * 256 * 6144
    numbers = [whole + split / 8, cache / 8, output / 8]
    assert stages[:3] == pytest.approx([2e-6 * count for count in numbers])
    assert stages[5] == pytest.approx(75 / 78 * 2048 * 6144 * 4.5 / 8e6, rel=1e-4)  # one expert


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatting")
    script("synthesize", "gemma-4-26b-nvfp4", folder, "--tiny", "--layers", 1, "--tokenizer")
    return [folder, "--sheaf", BINARY, "--shrink", 100]


def test_the_sweep_times_every_feature_through_both_apis(chatting):
    table = script("sweep", *chatting, "--cpu-time", "--callers", 2, SMALL_CACHE)
    lacking = [feature.name for feature in FEATURES if feature.needs in ("tools", "images")]
    for name in {feature.name for feature in FEATURES} - {*lacking} | {"streams"}:
        assert re.search(rf"^{name} .* gRPC .*\d\n{name} .* HTTP .*\d$", table, re.M), table
    assert re.search(r"^history .* Responses .*\d\nhistory .* Messages .*\d$", table, re.M)


def test_a_drafter_is_timed_on_each_task(chatting):
    lines = [*map(json.loads, script("drafting", *chatting, "--streams", 2).splitlines())]
    assert [(line["task"], line["streams"]) for line in lines] == [("edit", 2), ("prose", 2)]
    assert all(line["gain"] >= 1 and line["speedup"] > 0 for line in lines)


def test_no_costly_request_gets_a_short_chat_refused(chatting):
    lines = {
        line["kind"]: line for line in map(json.loads, script("contention", *chatting).splitlines())
    }
    assert list(lines) == ["quiet", *KINDS]
    assert lines["deep-schemas"]["ended"] == {"200": 1, "400": 2}
    assert lines["long-response"]["ended"] == {"200": 1}


def test_the_soak_passes_until_a_call_fails(chatting):
    brief = [*chatting, "--seconds", 1, "--callers", 8]
    printed = script("soak", *brief, SMALL_CACHE)
    assert printed.endswith("passed\n") and "host_kv_restores" in printed
    script("soak", *brief, "--serve=--max-streams 1 --max-queue 0", code=1)


def test_the_plot_has_a_point_for_each_steady_figure():
    common = {"model": "<a&b>", "row": "sweep", "prompt_tokens": 129, "cards": []}
    figures = {1: 500, 8: 2000, 64: None}
    lines = [json.dumps(common | {"streams": n, "figure": rate}) for n, rate in figures.items()]
    svg = ElementTree.fromstring(script("plot", input="\n".join(lines)))
    one, eight = ((int(p.get("cx")), int(p.get("cy"))) for p in svg.findall(".//{*}circle"))
    assert eight[0] < one[0] and eight[1] < one[1]  # slower for each, and higher in all
    assert "<a&b>, prompts of 129" in svg.itertext()
