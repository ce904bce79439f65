"""Synthetic checkpoints load, and have the statistics that a fair benchmark needs."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.e2e.harness import random_ids, sheaf
from tools.synthetic import distributions, tensors
from tools.synthetic.models import MODELS, write_model


@pytest.mark.parametrize("name", MODELS)
def test_logits_have_a_deviation_near_three(tmp_path, name):
    path = tmp_path / name.replace("-gguf", ".gguf")
    write_model(path, MODELS[name].tiny())
    prompt = ",".join(map(str, random_ids(300, 0)))
    scored = json.loads(sheaf("score", path, "--prompt-ids", prompt, "--json").stdout)
    assert 2.5 < np.std(scored["logprobs"]) < 3.5


@pytest.mark.parametrize(
    ("name", "published_gb"),
    [("qwen3-30b-gguf", 18.6), ("gpt-oss-20b-gguf", 12.1), ("gpt-oss-20b-mxfp4", 13.8)],
)
def test_a_full_size_is_the_published_one(name, published_gb):
    size_bytes = sum(tensor.size_bytes for tensor in MODELS[name].tensors())
    assert round(size_bytes / 1e9, 1) == published_gb


def test_a_seed_decides_the_bytes(tmp_path):
    model = replace(MODELS["qwen3-30b-gguf"].tiny(), num_hidden_layers=1)
    for name, seed in {"first": 1, "again": 1, "other": 2}.items():
        write_model(tmp_path / name, model, seed)
    first, again, other = ((tmp_path / name).read_bytes() for name in ["first", "again", "other"])
    assert first == again != other


@pytest.mark.parametrize(
    "distribution", [distributions.normal("BF16", 1), distributions.q4_k(1), distributions.E4M3]
)
def test_no_two_rows_are_equal_though_the_pool_is_small(tmp_path, monkeypatch, distribution):
    monkeypatch.setattr(tensors, "PIECE_BYTES", 4096)
    tensor = tensors.Tensor("large", (10_000, 256), distribution)
    tensors.write_files([tensors.Layout(tmp_path / "file", b"", {0: tensor})], 0)
    rows = np.fromfile(tmp_path / "file", np.uint8).reshape(10_000, -1)
    assert len({row.tobytes() for row in rows}) == len(rows)


def test_a_model_larger_than_the_disk_is_refused(tmp_path):
    huge = replace(MODELS["qwen3-30b-gguf"], vocab_size=10**9, hidden_size=2**20)
    with pytest.raises(OSError, match="GB are needed"):
        write_model(tmp_path / "huge.gguf", huge)
    assert not any(tmp_path.iterdir())
