"""A tokenizer as GGUF keys against the tokenizer.json that it came from, and both damaged.

SHEAF_FUZZ_ROUNDS makes the fuzzing longer. It shows most under --config=sanitize.
"""

import json
import os
import random
import subprocess

import pytest
from parity_test import reference
from shapes import FRAGMENTS, random_text
from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import generate_merges

ROUNDS = int(os.environ.get("SHEAF_FUZZ_ROUNDS", 150))
KINDS = {
    "smollm2": {"model": "gpt2", "pre": "smollm"},
    "gpt2": {"model": "gpt2", "pre": "gpt-2"},
    "llama3": {"model": "gpt2", "pre": "llama-bpe"},
    "qwen": {"model": "gpt2", "pre": "qwen2"},
    "o200k": {"model": "gpt2", "pre": "gpt-4o"},
    "tekken": {"model": "gpt2", "pre": "pixtral"},
    "qwen35": {"model": "gpt2", "pre": "qwen35"},
    "glm4": {"model": "gpt2", "pre": "glm4"},
    "deepseek": {"model": "gpt2", "pre": "deepseek-v3"},
    "minimax": {"model": "gpt2", "pre": "minimax-m2"},
    "kimi": {"model": "gpt2", "pre": "kimi-k2"},
    "gemma": {"model": "gemma4", "add_space_prefix": False, "add_bos_token": True},
    "llama2": {"model": "llama", "pre": "default"},
}


def convert(name):
    """The tokenizer, with only such added tokens as GGUF can describe, and its keys."""
    saved = json.loads(reference(name).to_str())
    saved["added_tokens"] = [t for t in saved["added_tokens"] if name == "smollm2"]
    model = saved["model"]
    if saved["post_processor"] and name != "smollm2":
        saved["post_processor"]["processors"][1]["special_tokens"].pop("</s>")
    if name == "llama2":
        model["merges"] = generate_merges(
            model["vocab"], {t: -i for t, i in model["vocab"].items()}
        )
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<left>", normalized=False)])
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    types = {id: 3 if t.special else 4 for id, t in tokenizer.get_added_tokens_decoder().items()}
    keys = KINDS[name] | {
        "tokens": tokens,
        "token_type": [types.get(id, 1) for id in range(len(tokens))],
        "bos_token_id": tokens.index("<s>"),
        "unknown_token_id": tokens.index("<unk>"),
    }
    if name == "llama2":
        keys["scores"] = [-float(id) for id in range(len(tokens))]
    else:
        keys["merges"] = [" ".join(pair) for pair in model["merges"]]
    return tokenizer, keys


def save(folder, keys):
    path = folder / "keys.json"
    path.write_text(json.dumps({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))
    return path


def drive(path, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    return subprocess.run(["tests/text/driver", path], input=lines, capture_output=True, text=True)


@pytest.mark.parametrize("name", KINDS)
def test_ids_and_text(tmp_path, name):
    tokenizer, keys = convert(name)
    rng = random.Random(1)
    texts = [random_text(rng, FRAGMENTS) for _ in range(200)]
    expected = [tokenizer.encode(text).ids for text in texts]
    requests = [{"text": text, "add_special": True, "parse_special": True} for text in texts]
    output = drive(save(tmp_path, keys), requests + [{"ids": ids} for ids in expected]).stdout
    replies = [json.loads(line) for line in output.split("\n")[:-1]]
    assert [reply["ids"] for reply in replies[:200]] == expected
    assert ["".join(reply["pieces"]) for reply in replies[200:]] == tokenizer.decode_batch(expected)


@pytest.mark.parametrize(("key", "value"), [("pre", "falcon"), ("pre", ""), ("model", "t5")])
def test_an_unknown_name_is_named(tmp_path, key, value):
    failed = drive(save(tmp_path, convert("qwen")[1] | {key: value}), [])
    assert f'tokenizer.ggml.{key} "{value}" is not supported' in failed.stderr


@pytest.mark.parametrize("as_gguf", [False, True])
@pytest.mark.parametrize("name", ["qwen", "llama2"])
def test_damage(tmp_path, name, as_gguf):
    path = save(tmp_path, convert(name)[1])
    if not as_gguf:
        reference(name).save(str(path), pretty=False)
    assert 0 < int(subprocess.check_output(["tests/text/fuzz", path, str(ROUNDS)])) < ROUNDS
