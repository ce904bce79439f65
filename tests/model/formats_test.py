"""Every format in every role, against the weights that its producer reads back."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.model import sample, to_gguf
from tests.model.sample import CONFIG, ROLES
from tests.model.schemes import SCHEMES

GGUF_TYPES = [
    "F32",
    "F16",
    "BF16",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]


@pytest.fixture(scope="module", params=[*SCHEMES, *GGUF_TYPES])
def case(request, tmp_path_factory):
    """What Sheaf loaded, what it should have, and the bytes of the file."""
    folder, weights = tmp_path_factory.mktemp("format"), sample.random_weights()
    if request.param in GGUF_TYPES:
        file = to_gguf.convert(
            folder / "model.gguf", weights, CONFIG, lambda _: Type[request.param]
        )
        return sample.load_by_role(file), weights, file.stat().st_size

    scheme = SCHEMES[request.param]
    stored, decoded = sample.quantize_all(weights, lambda _: scheme)
    stacked = sample.save(folder / "stacked", sample.stack_experts(stored), CONFIG, scheme.settings)
    loaded = sample.load_by_role(sample.save(folder, stored, CONFIG, scheme.settings))
    loaded["stacked experts"] = sample.load_by_role(stacked)["experts"]
    return loaded, decoded, (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("role", [role for role in ROLES if role != "router"])
def test_role(case, role):
    loaded, decoded, _ = case
    sample.assert_role(loaded, decoded, role)
    if role == "experts" and "stacked experts" in loaded:
        sample.assert_role({role: loaded["stacked experts"]}, decoded, role)


def test_weights_keep_about_their_stored_size(case):
    loaded, _, file_bytes = case
    parts = [part for role in ROLES for part in loaded[role]]
    assert sum(p["shape"][0] * p["shape"][1] * p["row_bytes"] for p in parts) < 1.1 * file_bytes


def test_formats_mix_within_qkv(tmp_path):
    mix = {
        "q_proj": "modelopt_nvfp4",
        "k_proj": "bf16",
        "v_proj": "mlx_6",
        "o_proj": "gptq_4_act_order",
        "gate_proj": "fp8_block",
        "up_proj": "compressed_packed4",
        "down_proj": "compressed_mxfp4",
    }
    stored, decoded = sample.quantize_all(
        sample.random_weights(), lambda module: SCHEMES.get(mix.get(module.rpartition(".")[2]))
    )
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG), decoded)


@pytest.mark.parametrize("types", ["Q4_K Q8_0 Q6_K Q5_1 Q5_K", "Q2_K IQ4_XS Q4_K IQ4_NL Q3_K"])
def test_gguf_types_mix_in_a_split_file(tmp_path, types):
    weights = sample.random_weights()
    *own, rest = types.split()
    mix = dict(zip(["attn_q", "attn_k", "attn_v", "ffn_up_exps"], own, strict=True))

    def choose(name):
        return Type[mix.get(name.split(".")[-2], rest)]

    to_gguf.convert(tmp_path / "model.gguf", weights, CONFIG, choose, split_max_tensors=6)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for path in (tmp_path, *parts):
        sample.assert_loads_as(path, weights)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS"])
def test_gguf_rows_of_many_blocks(tmp_path, kind):
    """The loading program also cuts each matrix wherever ranks could, and compares the slices."""
    weights, width = sample.random_weights(), 9 * 256
    for name in [name for name in weights if name.startswith(sample.BANK)]:
        shape = (sample.WIDTH, width) if "down_proj" in name else (width, sample.WIDTH)
        weights[name] = torch.randn(shape)
    config = CONFIG | {"moe_intermediate_size": width}
    file = to_gguf.convert(tmp_path / "model.gguf", weights, config, lambda _: Type[kind])
    sample.assert_loads_as(file, weights)
