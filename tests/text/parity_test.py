"""Sheaf's ids and text against those of Python's `tokenizers`."""

import functools
import itertools
import json
import random
import subprocess
import unicodedata

import pytest
from huggingface_hub import hf_hub_download
from shapes import SHAPES, random_text
from tokenizers import Tokenizer

NAMES = ["smollm2", *SHAPES]


@functools.cache
def reference(name):
    if name in SHAPES:
        return SHAPES[name]()
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    return Tokenizer.from_file(path)


@pytest.fixture
def ask(tmp_path):
    def run(name, requests):
        path = tmp_path / "tokenizer.json"
        reference(name).save(str(path))
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        output = subprocess.check_output(["tests/text/driver", path], input=lines.encode())
        return [json.loads(line) for line in output.splitlines()]

    return run


def check_ids(ask, name, texts, add_special=True, parse_special=True):
    tokenizer = reference(name)
    tokenizer.encode_special_tokens = not parse_special
    options = {"add_special": add_special, "parse_special": parse_special}
    for text, reply in zip(texts, ask(name, [{"text": t, **options} for t in texts]), strict=True):
        expected = tokenizer.encode(text, add_special_tokens=add_special).ids
        assert reply["ids"] == expected, ascii(text[:300])


def decode(ask, name, cases):
    replies = ask(name, [{"prompt": prompt, "ids": ids} for prompt, ids in cases])
    return ["".join(reply["pieces"]) for reply in replies]


@pytest.mark.parametrize("name", NAMES)
def test_ids_of_random_text(ask, name):
    rng = random.Random(1)
    for add_special, parse_special in itertools.product([False, True], repeat=2):
        check_ids(ask, name, [random_text(rng) for _ in range(100)], add_special, parse_special)


def test_nfc_of_every_mark_and_composed_character(ask):
    characters = [chr(code) for code in range(0x20000)]
    texts = [
        f"a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)} {c}"
        for c in characters
        if unicodedata.combining(c) or unicodedata.decomposition(c)[:1] not in ("", "<")
    ]
    check_ids(ask, "qwen", texts)


RUNS = ["a", "A", " ", "\n", " \n", "1", "日", "\u0301\u0323", "<s"]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen", "o200k", "gemma"])
def test_ids_of_long_runs(ask, name):
    check_ids(ask, name, [run * 3001 + "x" for run in RUNS])


@pytest.mark.parametrize(
    ("name", "run"), [("o200k", " "), ("o200k", "A"), ("qwen", "\u0301\u0323")]
)
def test_a_huge_run_needs_no_stack_and_no_quadratic_time(ask, name, run):
    text = run * 200_000
    (reply,) = ask(name, [{"text": text}])
    assert reference(name).decode(reply["ids"]) == reference("qwen").normalizer.normalize_str(text)


@pytest.mark.parametrize("name", ["smollm2", "gemma", "llama2", "mistral", "unknown", "isolated"])
def test_a_stream_continues_its_prompt(ask, name):
    rng, tokenizer = random.Random(2), reference(name)
    tokenizer.encode_special_tokens = False
    special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    # `tokenizers` fails to skip a special token whose text the normalizer changes.
    def text_of(ids):
        return tokenizer.decode([id for id in ids if id not in special])

    cases, expected = [], []
    for _ in range(300):
        ids = tokenizer.encode(random_text(rng)).ids
        cut = rng.choice([0, rng.randint(0, len(ids))])
        before, whole = text_of(ids[:cut]), text_of(ids)
        if not before.endswith("\ufffd"):
            cases.append((ids[:cut], ids[cut:]))
            expected.append(whole[len(before) :])
    assert decode(ask, name, cases) == expected


def test_broken_characters_and_unknown_ids(ask):
    rng, tokenizer = random.Random(3), reference("gpt2")
    limits = [258, 258, tokenizer.get_vocab_size() + 100]
    streams = [[rng.randrange(rng.choice(limits)) for _ in range(40)] for _ in range(1000)]
    assert decode(ask, "gpt2", [([], ids) for ids in streams]) == tokenizer.decode_batch(streams)
