"""Folders whose only tokenizer is Kimi's tiktoken.model or Mistral's tekken.json give tiktoken's
ids. SHEAF_TEKKEN names a published tekken.json, whose tokens then replace the test's own."""

import base64
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
import tiktoken
from safetensors.numpy import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.text import shapes

UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
UPPER, LOWER = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (UPPER, LOWER))
WORDS = [f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"]
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        *(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{shapes.CONTRACTION}?" for word in WORDS),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
FRAGMENTS = [*shapes.FRAGMENTS, "[BOS]", "<think>", "[INST]", "<SPECIAL_25>", " " * 600]
TEXTS = [shapes.random_text(random.Random(seed), FRAGMENTS) for seed in range(400)]


@pytest.fixture(scope="module")
def tokens():
    """Their bytes, by rank."""
    if "SHEAF_TEKKEN" in os.environ:
        published = json.loads(Path(os.environ["SHEAF_TEKKEN"]).read_text())
        return [base64.b64decode(token["token_bytes"]) for token in published["vocab"]]
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    merges = json.loads(shapes.SHAPES["tekken"]().to_str())["model"]["merges"]
    learnt = [bytes(byte_of[letter] for letter in "".join(pair)) for pair in merges]
    spaces = [b" " * 2**power for power in range(1, 9)]
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *learnt, *spaces]))


def encode(folder, model_type, **files):
    """What the `encode` program answers, or its refusal as a string."""
    save_file({}, folder / "model.safetensors")
    for name, content in (files | {"config_json": {"model_type": model_type}}).items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / ".".join(name.rsplit("_", 1))).write_text(text)
    asked = {"input": json.dumps({"texts": TEXTS}), "capture_output": True, "text": True}
    done = subprocess.run(["tests/checkpoints/encode", folder], **asked)
    assert done.returncode in (0, 3), done.stderr
    return done.stderr if done.returncode else json.loads(done.stdout)


def expected_ids(pattern, ranks, added):
    oracle = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
    return [oracle.encode(text, allowed_special="all") for text in TEXTS]


def kimi_files(tokens, line_end="\n"):
    first, lines = len(tokens), [base64.b64encode(token).decode() for token in tokens]
    listed = {first: "[BOS]", first + 1: "[EOS]", first + 22: "<think>", first + 255: "[PAD]"}
    decoder = {
        id: {"content": text, "special": text != "<think>", "normalized": False}
        for id, text in listed.items()
    }
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": decoder}
    return {
        "tiktoken_model": "".join(f"{line} {rank}{line_end}" for rank, line in enumerate(lines)),
        "tokenizer_config_json": config | {"bos_token": "[BOS]", "eos_token": "[EOS]"},
    }


@pytest.mark.parametrize(("model_type", "line_end"), [("kimi_k2", "\n"), ("deepseek_v3", "\r\n")])
def test_kimi(tmp_path, tokens, model_type, line_end):
    found, first = encode(tmp_path, model_type, **kimi_files(tokens, line_end)), len(tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    assert found["texts"] == expected_ids(KIMI, ranks, {"[BOS]": first, "<think>": first + 22})
    assert found["special"] == [first + i for i in range(256) if i != 22]
    assert found["end_token"] == first + 1


def tekken_file(tokens, **more):
    sizes = {"default_vocab_size": len(tokens) - 3 + 30, "default_num_special_tokens": 30}
    ranked = [
        {"rank": i, "token_bytes": base64.b64encode(t).decode()} for i, t in enumerate(tokens)
    ]
    return {"config": {"pattern": shapes.TEKKEN} | sizes, "vocab": ranked} | more


@pytest.mark.parametrize("names", [None, ["<unk>", "<s>", "</s>", "[BOS]", "[INST]"]])
def test_tekken(tmp_path, tokens, names):
    listed = names and [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    found = encode(tmp_path, "mistral3", tekken_json=tekken_file(tokens, special_tokens=listed))
    added = {"<unk>": 0, "<s>": 1, "</s>": 2, "[INST]": 3, "<SPECIAL_25>": 25}
    added |= {name: id for id, name in enumerate(names or [])}
    ranks = {token: 30 + rank for rank, token in enumerate(tokens[:-3])}
    assert found["texts"] == [[1, *ids] for ids in expected_ids(shapes.TEKKEN, ranks, added)]
    assert (found["special"], found["end_token"]) == (list(range(30)), 2)


def test_damaged_files_are_named(tmp_path):
    files, tekken = kimi_files([b"a", b"b"]), tekken_file([b"a", b"b", b"c", b"d", b"e"])
    assert "tekken.json lacks" in encode(tmp_path, "mistral", tekken_json=tekken | {"vocab": []})
    for ranks in "YQ== 0\nYQ== 1", "YQ== 0\nYg== 2", "YQ== 0\n* 1", "YQ== 0\nYg":
        refusal = encode(tmp_path, "kimi_k2", **files | {"tiktoken_model": ranks})
        assert "tiktoken.model has no new token in base64 for rank 1" in refusal
