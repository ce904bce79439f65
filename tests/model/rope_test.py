"""Rotary frequencies of the published models, against transformers' own FP32 values."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.model import loading, sample

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 1e6},
        {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"rope_theta": 1e6, "rope_scaling": YARN | {"factor": 4.0}},
        {"rope_theta": 1.5e5, "rope_scaling": YARN | {"factor": 32.0, "truncate": False}},
        {
            "rope_scaling": YARN
            | {"factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16.0}
        },
        {
            "rope_parameters": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            }
        },
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ],
)
def test_frequencies(tmp_path, keys):
    config = sample.CONFIG | {"rope_theta": 1e4, "max_position_embeddings": 16384} | keys
    folder = sample.save(tmp_path, sample.random_weights(), config)
    expected = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(folder))
    (layer,) = loading.describe(folder)["layers"]
    # torch's powers are themselves only within one unit in the last place.
    np.testing.assert_array_max_ulp(
        torch.tensor(layer["frequencies"]).numpy(), expected.inv_freq.numpy(), 2
    )
    assert layer["rope_scale"] == np.float32(expected.attention_scaling)
