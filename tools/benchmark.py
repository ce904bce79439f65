"""Measures full-size models of random weights at a gRPC client, beside their floors and llama.cpp.

Each figure is printed as a line of JSON as soon as it is known, and in short on standard error.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import program, serving_parser, user_path
from tools.measure import references
from tools.measure.host_tier import TIER_LOADS
from tools.measure.loads import (
    DEFAULT_MAX_STREAMS,
    DRAFT_LOADS,
    GREEDY,
    LOADS,
    Client,
    ask_cards,
    bench,
    output_of,
    with_figure,
)
from tools.measure.server import Server
from tools.synthetic.drafters import drafter_for
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gguf import GgufDecoder
from tools.synthetic.models import MODELS, Model, write_model
from tools.synthetic.tensors import Json

ALL_LOADS = [*LOADS, *DRAFT_LOADS, *TIER_LOADS]
GGUF_LOADS = "1-stream,sampled,16k,8-streams,64-streams,prefill"
USUAL_LOADS = {
    "gemma-4-26b-nvfp4": "1-stream,sampled,prefill,100-streams,second-turn,beside-32k,128k,sweep",
    "gemma-4-26b-fp8": "1-stream,prefill,100-streams",
    "qwen3-30b-gguf": f"{GGUF_LOADS},skewed,sweep",
    "gpt-oss-20b-gguf": f"{GGUF_LOADS},skewed,second-turn,beside-32k,sweep",
    "gpt-oss-20b-mxfp4": "saturated",
    "qwen3.6-35b-fp8": "1-stream,64-streams,prefill,second-turn",
}
REHEARSAL_DIVISOR = 32


Floors = dict[tuple[int, int], float]  # by context and streams


def with_share(result: Json, floors: dict[int, float]) -> Json:
    floor = floors.get(result.get("streams", 1))
    if not floor or not result["figure"]:
        return result
    return result | {"share_of_floor": result["figure"] / floor}


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.divisor = REHEARSAL_DIVISOR if options.tiny else 1
        self.cards = ask_cards("name")
        self.started_at = time.monotonic()
        self.failed = False

    def record(self, model: str, row: str, results: Iterable[Json]) -> None:
        """Prints each result. A failure is printed as a line too, and the other rows go on."""
        try:
            for figures in results:
                self.print(figures | {"model": model, "row": row})
        except (OSError, ValueError, grpc.RpcError) as error:
            self.failed = True
            self.print({"model": model, "row": row, "error": str(error)[-800:]})

    def print(self, line: Json) -> None:
        print(json.dumps(line | {"cards": self.cards}), flush=True)
        row = f"{line['row']} {line.get('peer_of') or line.get('context') or ''}"
        row += f"x{line['streams']}" if line.get("streams", 1) > 1 else ""
        figure = line.get("figure")
        text = f"{figure:9.5g} {line['unit']}" if figure else line.get("error", "no steady figure")
        text += f", {line['share_of_floor']:.0%} of the floor" if "share_of_floor" in line else ""
        elapsed = time.monotonic() - self.started_at
        print(f"{elapsed:4.0f}s {line['model']:18} {row:20} {text}", file=sys.stderr, flush=True)

    def ceiling(self) -> Iterator[Json]:
        figures = json.loads(output_of(self.options.ceiling))
        yield {"figure": figures["bf16_tflop_per_second"], "unit": "TFLOP/s"}

    def floors(self, model: Model, loads: list[str], found: Floors) -> Iterator[Json]:
        for step in sorted({step for load in loads for step in LOADS[load].steps}):
            floor = references.floor(self.options.floor, model, *step)
            found[step] = floor["figure"]
            yield floor

    def serve(self, name: str, path: Path, loads: list[str], floors: Floors) -> Iterator[Json]:
        streams = max(LOADS[load].streams for load in loads)
        # Random weights repeat themselves, so lookup would gain what it does not on real text.
        arguments = ["--draft", "none", *self.options.serve.split()]
        arguments += ["--max-streams", streams] if streams > DEFAULT_MAX_STREAMS else []
        with Server(self.options.sheaf, "serve", [path, *arguments]) as server:
            yield {"figure": server.start_seconds, "unit": "s until ready", "options": arguments}
            (model,) = server.api.ListModels().models
            client = Client(server, model.vocabulary_size, self.divisor)
            for load in loads:
                own = {step[1]: floors[step] for step in LOADS[load].steps if step in floors}
                self.record(name, load, (with_share(r, own) for r in LOADS[load].run(client)))

    @contextmanager
    def serve_small(self, path: Path, tokens: int, options: list[object]) -> Iterator[Client]:
        arguments = ["--draft", "none", "--kv-tokens", -(-tokens // self.divisor)]
        arguments += [*self.options.serve.split(), *options]
        with Server(self.options.sheaf, "serve", [path, *arguments]) as server:
            (model,) = server.api.ListModels().models
            yield Client(server, model.vocabulary_size, self.divisor)

    def force_gains(self, path: Path, drafter: Path, count: int, load: str) -> Iterator[Json]:
        streams, tokens_in, tokens_out, options, key = DRAFT_LOADS[load]
        sizes = -(-streams // self.divisor), tokens_in // self.divisor, tokens_out
        subject = [path, "--draft", drafter, *self.options.serve.split()]
        for gain in self.options.gains.split(","):
            forced = f"{options} {GREEDY} --draft-tokens {count} --forced-gain {gain}"
            figures = bench(self.options.sheaf, subject, sizes, forced)
            yield with_figure(figures, key, f"tokens/s at a gain of {gain}")

    def measure_drafts(self, name: str, model: Model, path: Path, loads: list[str]) -> None:
        built_in = getattr(model, "mtp_num_hidden_layers", 0)
        drafter = path if built_in else path.with_name(f"{path.name}-drafter")
        is_new = not (drafter / "config.json").exists()
        if is_new:
            write_checkpoint(drafter, drafter_for(model, self.options.tiny))
        for load in loads:
            self.record(name, load, self.force_gains(path, drafter, 3 if built_in else 4, load))
        if is_new and self.options.discard:
            shutil.rmtree(drafter)

    def measure(self, name: str, loads: list[str]) -> Iterator[Json]:
        options = self.options
        model = MODELS[name].tiny() if options.tiny else MODELS[name]
        is_gguf = isinstance(model, GgufDecoder)
        path = options.folder / (name + "-tiny" * options.tiny + ".gguf" * is_gguf)
        is_new = not (path if is_gguf else path / "config.json").exists()
        if is_new:
            start = time.monotonic()
            write_model(path, model)
            yield {"figure": time.monotonic() - start, "unit": "s to write"}
        try:
            if drafted := [load for load in loads if load in DRAFT_LOADS]:
                self.measure_drafts(name, model, path, drafted)
            for load in (load for load in loads if load in TIER_LOADS):
                self.record(name, load, TIER_LOADS[load](partial(self.serve_small, path)))
            if not (loads := [load for load in loads if load in LOADS]):
                return
            floors: Floors = {}
            if options.floor:
                self.record(name, "floor", self.floors(model, loads, floors))
            self.record(name, "server", self.serve(name, path, loads, floors))
            if options.llama and is_gguf:
                peer = references.llama_cpp(options.llama, path, loads, self.divisor)
                self.record(name, "llama.cpp", peer)
        finally:
            if is_new and options.discard:
                (Path.unlink if is_gguf else shutil.rmtree)(path)

    def run(self) -> None:
        if self.options.ceiling:
            self.record("", "cuBLAS", self.ceiling())
        for name, loads in self.options.choices or map(choice, MODELS):
            self.record(name, "checkpoint", self.measure(name, loads))


def choice(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition(":")
    loads = (listed or USUAL_LOADS.get(name, "1-stream")).split(",")
    if unknown := ({name} - MODELS.keys()) | (set(loads) - set(ALL_LOADS)):
        raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is unknown; see --help")
    return name, loads


def main() -> None:
    parser = serving_parser(__doc__)
    parser.epilog = f"Models: {', '.join(MODELS)}. Loads: {', '.join(ALL_LOADS)}."
    parser.add_argument("folder", type=user_path, help="where checkpoints are found, or written")
    parser.add_argument("choices", nargs="*", type=choice, metavar="MODEL[:LOAD,...]")
    parser.add_argument("--floor", type=program, help="the program //tools/gpu:floor")
    parser.add_argument("--ceiling", type=program, help="the program //tools/gpu:ceiling")
    parser.add_argument("--llama", type=user_path, help="a folder with llama.cpp's benchmarks")
    parser.add_argument("--gains", default="3", help="forced gains for the draft loads: 2,3,4")
    parser.add_argument("--discard", action="store_true", help="delete what this run writes")
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny models and loads")
    benchmark = Benchmark(parser.parse_intermixed_args())
    benchmark.run()
    if benchmark.failed:
        sys.exit("a measurement failed")


if __name__ == "__main__":
    main()
