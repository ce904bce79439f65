"""Seeded damage to each container's header and config. It shows most under --config=sanitize.

SHEAF_FUZZ_ROUNDS makes it longer.
"""

import os
import subprocess

import pytest
from gguf import GGMLQuantizationType as Type

from tests.model import sample, to_gguf
from tests.model.schemes import SCHEMES
from tests.oracle.families import write_family
from tests.oracle.tiny import write_tiny_gemma4

ROUNDS = int(os.environ.get("SHEAF_FUZZ_ROUNDS", 200))


def fuzz(checkpoint, file):
    command = [os.environ["SHEAF_MUTATE"], checkpoint, file, str(ROUNDS), str(ROUNDS)]
    loaded = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert loaded < ROUNDS  # some of the damage was felt


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "scheme", ["fp8_block", "gptq_3_act_order", "compressed_packed3_asymmetric", "mlx_5"]
)
def test_safetensors(tmp_path, scheme, file):
    stored, _ = sample.quantize_all(sample.random_weights(), lambda _: SCHEMES[scheme])
    fuzz(sample.save(tmp_path, stored, sample.CONFIG, SCHEMES[scheme].settings), tmp_path / file)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_sharded_gemma4(tmp_path, file):
    fuzz(write_tiny_gemma4(tmp_path, tokenizer=False), tmp_path / file)


@pytest.mark.parametrize("case", ["gemma4_moe", "llama_f16", "gpt_oss"])
def test_gguf(tmp_path, case):
    weights, config = sample.read_saved(write_family(tmp_path, case))
    tokens = {"token_list": ["a", "<eos>"], "token_types": [1, 3]}
    file = to_gguf.convert(
        tmp_path / "model.gguf", weights, config, lambda _: Type.Q5_1, extra=tokens
    )
    fuzz(file, file)
