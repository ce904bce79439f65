"""A tiny Gemma 4 NVFP4 checkpoint and its tokenizer, written in a moment and without torch."""

from dataclasses import replace
from pathlib import Path

from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import TINY
from tools.synthetic.tokenizer import write_tokenizer

VOCABULARY = TINY.vocab_size


def write_tiny_gemma4(folder: Path, *, seed: int = 0, tokenizer: bool = True, **sizes: int) -> Path:
    """`sizes` replace fields of `TINY`. Its end tokens are 1, 106 and 50."""
    write_checkpoint(folder, replace(TINY, **sizes), seed)
    if tokenizer:
        write_tokenizer(folder, VOCABULARY)
    return folder
