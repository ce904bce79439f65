"""What Sheaf's figures are compared with: the floor under a decode step, and llama.cpp."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tools.measure.loads import output_of
from tools.synthetic.models import Model
from tools.synthetic.nemotron import NemotronNvfp4
from tools.synthetic.tensors import Json

SCAN_STREAMS = 8  # as REFINE_OUTPUT_LIMIT

# A tensor's role is the first whose pattern its name has.
ROLES = {
    "other": r"^mtp|norm|vision|sinks|scalar|tokens_per_layer",
    "embedding": r"embed_tokens|token_embd|embeddings",
    "head": r"^lm_head|^output",
    "expert_down": r"\.experts.*(down|w2)|down_exps",
    "expert_up": r"\.experts|_exps",
    "down": r"down_proj",
    "output": r"o_proj|out_proj|attn_output",
    "qkv": r"attn|in_proj|mixer.[qkv]_proj",
    "up_and_router": r"",
}

# Of a model with latent attention, every rank reads these whole, and its share of the rest.
WHOLE_ON_EACH_RANK = r"_a_proj|indexer|mlp\.gate\."


def floor_layers(model: Model) -> int:
    """Each is a mixer and a feed-forward block, which Nemotron counts as two layers."""
    return model.num_hidden_layers // (2 if isinstance(model, NemotronNvfp4) else 1)


def floor_stages(
    model: Model, context: int, streams: int = 1, ranks: int = 1
) -> tuple[float, list[float]]:
    """The MB that a step reads of the head, and in each stage of an average layer.

    Streams choose their experts evenly. A 16-bit head counts as its 8-bit scan where Sheaf scans.
    A stage that waits for the router is negative.
    """
    size = dict.fromkeys(ROLES, 0.0)
    for tensor in model.tensors():
        role = next(role for role, pattern in ROLES.items() if re.search(pattern, tensor.name))
        scanned = role in ("embedding", "head") and tensor.distribution.dtype in ("BF16", "F16")
        parts = 1 if re.search(WHOLE_ON_EACH_RANK, tensor.name) else ranks
        size[role] += tensor.size_bytes / parts / (2 if scanned and streams <= SCAN_STREAMS else 1)
    cache = streams * model.kv_bytes(context) / ranks
    stages = [size["qkv"], cache, size["output"], size["up_and_router"]]
    if size["expert_up"]:
        chosen = 1 - (1 - model.chosen_share) ** streams
        stages += [-chosen * size["expert_up"] - size["down"], chosen * size["expert_down"]]
    else:
        stages += [size["down"]]
    head = size["head"] or size["embedding"]
    return head / 1e6, [stage / 1e6 / floor_layers(model) for stage in stages]


def floor(program: Path, model: Model, context: int, streams: int, ranks: int = 1) -> Json:
    head_mb, stages_mb = floor_stages(model, context, streams, ranks)
    figures = json.loads(output_of(program, floor_layers(model), head_mb, *stages_mb))
    return figures | {
        "figure": streams * figures["tokens_per_second"],
        "unit": "tokens/s",
        "context": context,
        "streams": streams,
    }


def llama_cpp(folder: Path, gguf: Path, loads: list[str], divisor: int) -> Iterator[Json]:
    """Runs the loads that llama.cpp's benchmarks have too, with the best batch sizes known."""
    libraries = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"

    def run(program: str, options: str, key: str, names: list[str]) -> Iterator[Json]:
        arguments = [folder / program, "-m", gguf, "-b", 4096, "-ub", 2048, *options.split()]
        printed = output_of(*arguments, env=os.environ | {"LD_LIBRARY_PATH": libraries})
        results = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        for name, result in zip(names, results[-len(names) :], strict=True):
            yield {"peer_of": name, "figure": result[key], "unit": "tokens/s", "options": options}

    def chosen(sizes: dict[str, int]) -> tuple[list[str], str]:
        names = [name for name in sizes if name in loads]
        return names, ",".join(str(-(-sizes[name] // divisor)) for name in names)

    single = "-fa 1 -r 3 -o jsonl"
    names, depths = chosen({"1-stream": 1024, "16k": 16384})
    if names:
        yield from run("llama-bench", f"{single} -p 0 -n 128 -d {depths}", "avg_ts", names)
    names, length = chosen({"prefill": 8192})
    if names:
        yield from run("llama-bench", f"{single} -p {length} -n 0", "avg_ts", names)
    names, counts = chosen({"8-streams": 8, "64-streams": 64})
    if names:
        sizes = f"-c {81920 // divisor} -npp {1024 // divisor} -ntg 64 -npl 8,{counts}"  # 8 to warm
        options = f"-ngl 99 -fa on --output-format jsonl {sizes}"
        yield from run("llama-batched-bench", options, "speed_tg", names)
