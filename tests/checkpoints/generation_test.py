"""The generation config and the tokenizer's end token, against transformers' `generate`."""

import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from tests.checkpoints.folders import edit_json, saved_model, sheaf

PROMPT = [2, 30, 40, 50]
GENERATION = "generation_config.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(saved_model("llama_f32"), tmp_path / "model")


def generate(folder, *options):
    prompt = ",".join(map(str, PROMPT))
    found = sheaf("generate", folder, "--prompt-ids", prompt, "--max-tokens=8", *options)
    return found if isinstance(found, str) else found["tokens"]


def greedy(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, **options)
    return tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("file", [GENERATION, "config.json"])
@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "repetition_penalty"])
def test_settings_in_either_file(folder, file, key):
    usual = greedy(folder)
    values = {"suppress_tokens": [*usual, 10**6], "bad_words_ids": [[token] for token in usual]}
    (folder / GENERATION).unlink()
    edit_json(folder / file, **{key: values.get(key, 0.2), "do_sample": False})
    assert generate(folder) == greedy(folder) != usual


def test_suppressed_tokens_are_not_sampled(folder):
    edit_json(folder / GENERATION, suppress_tokens=list(range(3, 512)))
    assert set(generate(folder, "--temperature=5", "--ignore-eos")) <= {0, 1, 2}
    edit_json(folder / GENERATION, suppress_tokens=list(range(512)))
    assert "suppress_tokens leaves no token" in generate(folder)


def test_the_end_token_of_the_tokenizer_ends_a_reply_too(folder):
    usual = greedy(folder)
    names = {f"<{id}>": id for id in range(512)}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(names, [])), eos_token=f"<{usual[4]}>"
    ).save_pretrained(folder)
    assert generate(folder, "--temperature=0") == greedy(folder, eos_token_id=usual[4]) != usual
    edit_json(folder / GENERATION, eos_token_id=usual[0])
    assert generate(folder, "--temperature=0") == usual[:1]


@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("no_repeat_ngram_size", 3, 0),
        ("num_beams", 4, 1),
        ("typical_p", 0.5, 1.0),
        ("forced_eos_token_id", 0, None),
        ("begin_suppress_tokens", [5], []),
        ("bad_words_ids", [[5, 6]], None),
        ("stop_strings", "x", None),
    ],
)
def test_other_settings_are_refused_unless_overridden(folder, key, value, neutral):
    edit_json(folder / GENERATION, do_sample=False, **{key: neutral})
    usual = generate(folder)
    edit_json(folder / GENERATION, **{key: value})
    assert f"{GENERATION}: {key}" in generate(folder)
    assert generate(folder, "--override-generation-config", f'{{"{key}": null}}') == usual
    assert len(usual) == 8
