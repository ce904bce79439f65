"""A trained model from the hub. SHEAF_TRAINED_MODEL names another id, or a folder."""

import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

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
