"""Writes a full-size checkpoint of seeded random weights, in its published layout.

The weights are sized so that the model works as hard as a trained one: tokens spread over the
experts, attention scores have a deviation of 1 to 3 and logits near 3, and every tensor moves the
result.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from tools.arguments import user_path
from tools.synthetic.drafters import drafter_for
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gguf import GgufDecoder
from tools.synthetic.models import MODELS, write_model
from tools.synthetic.tokenizer import write_tokenizer
from tools.synthetic.towers import with_tower


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("path", type=user_path, help="a new GGUF file, or a new or empty folder")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--tiny", action="store_true", help="a shape of a few megabytes")
    parser.add_argument("--tokenizer", action="store_true", help="add a tokenizer and a template")
    parser.add_argument("--tower", action="store_true", help="add a vision tower, and a tokenizer")
    parser.add_argument("--drafter", action="store_true", help="write a drafter for it instead")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = MODELS[options.model].tiny() if options.tiny else MODELS[options.model]
    if options.layers is not None:
        model = replace(model, num_hidden_layers=options.layers)
    if model.num_hidden_layers < 1 or options.seed < 0:
        parser.error("--layers must be positive, and --seed not negative")
    if options.tokenizer and isinstance(model, GgufDecoder):
        parser.error("--tokenizer is not for GGUF files")
    multimodal = with_tower(model, options.tiny) if options.tower else None
    if options.tower and not multimodal:
        parser.error("--tower is for Gemma 4 and Qwen3.6")
    try:
        if options.path.is_file() or any(options.path.glob("*")):
            parser.error(f"{options.path} is taken")
        if multimodal:
            write_checkpoint(options.path, multimodal, options.seed)
            vocabulary = model.vocab_size
            write_tokenizer(options.path, vocabulary, True, multimodal.tokens, multimodal.markup)
            return
        if options.drafter:
            write_checkpoint(options.path, drafter_for(model, options.tiny), options.seed)
        else:
            write_model(options.path, model, options.seed)
        if options.tokenizer:
            write_tokenizer(options.path, model.vocab_size, chat=True)
    except OSError as error:
        parser.exit(1, f"cannot write {options.path}: {error}\n")


if __name__ == "__main__":
    main()
