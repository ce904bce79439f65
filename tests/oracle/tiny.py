"""A tiny Gemma 4 NVFP4 checkpoint and its tokenizer, written in a moment and without torch."""

import itertools
import json
import string
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import TINY

VOCABULARY = TINY.vocab_size
SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>"]


def write_tokenizer(folder: Path) -> None:
    """Gemma's kind, BPE with byte fallback, with a token for every id. Texts start with <bos>."""
    tokens = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += "▁" + string.ascii_letters + string.digits + ".,"
    pairs = itertools.product("▁etaoinshrdlucm", "etaoinshrdlucm")
    merges = list(itertools.islice(pairs, VOCABULARY - len(tokens)))
    tokens += [left + right for left, right in merges]
    ids = {token: index for index, token in enumerate(tokens)}

    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", ids["<bos>"])]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_tiny_gemma4(folder: Path, *, seed: int = 0, tokenizer: bool = True, **sizes: int) -> Path:
    """`sizes` replace fields of `TINY`. Its end tokens are 1, 106 and 50."""
    write_checkpoint(folder, replace(TINY, **sizes), seed)
    if tokenizer:
        write_tokenizer(folder)
    return folder
