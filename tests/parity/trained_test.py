"""A trained model from the hub. SHEAF_TRAINED_MODEL names another id, or a folder."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from tests.e2e.harness import Server, wait_for
from tests.oracle import reference
from tests.parity.compare import ON_CPU, assert_parity, sheaf

MODEL = os.environ.get("SHEAF_TRAINED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = (
    "A sheaf is a bundle of cut stalks, tied together after the harvest so that the grain can dry. "
    "Before machines did this work, reapers went ahead with sickles, and binders followed them, "
    "twisting a handful of straw into a band for each bundle. Eight or twelve sheaves were then "
    "stood on end to make a stook, which shed the rain and let the wind through. After 2 weeks "
    "the farmer carted them to the barn, where they waited for threshing in the winter."
)


@pytest.fixture(scope="module")
def folder() -> Path:
    if Path(MODEL).is_dir():
        return Path(MODEL)
    files = ["*config.json", "tokenizer.json", "model*.safetensors*"]
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))


def test_logprobs(folder):
    assert_parity(folder, transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT))


@torch.no_grad()
def test_greedy_text(folder):
    """Each token is the oracle's best after those before it, or on a GPU within rounding of it."""
    prompt = "The three primary colors are"
    options = ["--max-tokens", 24, "--temperature", 0, "--ignore-eos"]
    reply = sheaf("generate", folder, prompt, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(prompt) + reply["tokens"]], device=reference.DEVICE)
    logits = reference.load(folder)(ids).logits[0, -25:-1]
    shortfall = logits.amax(1) - logits.gather(1, ids[0, -24:, None]).flatten()
    assert len(reply["tokens"]) == 24
    assert shortfall.max() <= (0 if ON_CPU else 0.2)
    assert reply["text"] == tokenizer.decode(reply["tokens"], skip_special_tokens=True)


SOURCE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)


def variance(values):
    center = mean(values)
    return mean([(value - center) ** 2 for value in values])
"""


def test_lookup_gains_over_two_tokens_a_step_on_an_edit(folder):
    before = f"# Before\n```python\n{SOURCE}```\n\n# After renaming variance to spread\n"
    prompt = {"text": before + "```python\ndef mean(values):\n    total"}
    with Server(folder, "--context", 512) as server:
        count = len(server.decode(prompt=prompt, max_tokens=48).tokens)
        accepted = wait_for(
            lambda: server.wait_until_idle() or server.metric("draft_accepted_tokens_total")
        )
    print(f"a gain of {count / (count - accepted):.2f}")
    assert count / (count - accepted) > 2
