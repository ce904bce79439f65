"""Times one rank's share of a full-size model with latent attention, beside its floor.

It runs on one GPU, with the collectives left out, and prints a line of JSON for each context. Only
the layers up to the first with experts are written, and the rank loads the last of them many times.
"""

import argparse
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import positive, program, user_path
from tools.measure.loads import output_of
from tools.measure.references import floor
from tools.synthetic.deepseek import GlmFlashFp8
from tools.synthetic.models import MODELS, write_model

CONTEXTS = 1024, 100_000


def main() -> None:
    models = {name: model for name, model in MODELS.items() if isinstance(model, GlmFlashFp8)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("folder", type=user_path, help="for the checkpoint; written if absent")
    parser.add_argument("--ranks", type=positive, default=8)
    parser.add_argument("--trace", type=program, required=True, help="built by //tools/gpu:trace")
    parser.add_argument("--floor", type=program, required=True, help="built by //tools/gpu:floor")
    options = parser.parse_args()
    model = models[options.model]
    if not (options.folder / "config.json").exists():
        first_layers = replace(model, num_hidden_layers=model.first_k_dense_replace + 1)
        write_model(options.folder, first_layers)

    share = "--ranks", options.ranks, "--layers", model.num_hidden_layers
    trace = output_of(options.trace, options.folder, *share, *(f"1@{n}" for n in CONTEXTS))
    print(trace, file=sys.stderr)
    for context, step_ms in re.findall(r"^1@(\d+): ([\d.]+) ms", trace, re.M):
        floor_ms = floor(options.floor, model, int(context), 1, options.ranks)["step_us"] / 1e3
        figures = {"context": int(context), "step_ms": float(step_ms), "floor_ms": floor_ms}
        print(json.dumps(figures | {"share_of_floor": floor_ms / float(step_ms)}), flush=True)


if __name__ == "__main__":
    main()
