"""The forms in which models with latent attention are published, and configs that cannot be."""

import json
import shutil

import pytest
from gguf import GGMLQuantizationType as Type

from tests.model import loading, sample, schemes, to_gguf
from tests.model.parity_test import assert_parity, convert_with_mlx
from tests.oracle.families import write_family


def test_kimi_with_experts_in_int4(tmp_path):
    """Moonshot's names, which differ from those that transformers saves."""
    weights, config = sample.read_saved(write_family(tmp_path, "kimi_k25"))
    scheme = schemes.packed(4, group_size=32)
    stored, decoded = sample.quantize_all(weights, lambda name: ".experts." in name and scheme)
    stored = {name.replace("model.blocks.", "model.layers."): it for name, it in stored.items()}
    text = config["text_config"] | {"model_type": "kimi_k2", "quantization_config": scheme.settings}
    folder = sample.save(tmp_path / "quantized", stored, config | {"text_config": text})
    assert_parity(folder, decoded, config, tmp_path)


def test_mlx(tmp_path):
    """mlx-lm itself cuts kv_b_proj in two, and quantizes each half along its own rows."""
    weights, config = sample.read_saved(write_family(tmp_path, "deepseek_v3"))
    rope = config["rope_parameters"]
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": rope | {"type": "yarn"}}
    convert_with_mlx(tmp_path, config, config | older)
    for name, weight in to_gguf.split_by_head(weights, config).items():
        if weight.dim() == 1 or name.endswith("mlp.gate.weight"):
            weight.copy_(weight.bfloat16())
        else:
            rows = weight.flatten(0, -2).contiguous()
            weight.copy_(schemes.mlx(5, 32).quantize(rows)[1].view(weight.shape))
    assert_parity(tmp_path / "mlx", weights, config, tmp_path)


def test_early_gguf_files(tmp_path):
    """They keep kv_b_proj whole."""
    weights, config = sample.read_saved(write_family(tmp_path, "deepseek_v3"))
    file = to_gguf.convert(tmp_path / "old.gguf", weights, config, lambda _: Type.Q8_0, split=False)
    assert_parity(file, weights, config, tmp_path)
    unbiased = {name: it for name, it in weights.items() if "correction" not in name}
    file = to_gguf.convert(tmp_path / "v2.gguf", unbiased, config, lambda _: Type.F32)
    loading.assert_refused(file, "DeepSeek V2 needs")


@pytest.mark.parametrize("scheme", ["bf16", "gptq_4_act_order"])
def test_kv_b_proj_is_decoded_and_cut_by_head(tmp_path, scheme):
    weights, config = sample.read_saved(write_family(tmp_path, "glm4_moe_lite"))
    chosen = schemes.SCHEMES[scheme]
    stored, decoded = sample.quantize_all(weights, lambda _: chosen)
    parts = loading.decode(sample.save(tmp_path / "quantized", stored, config, chosen.settings))
    at, halves = "model.layers.1.self_attn.", to_gguf.split_by_head(decoded, config)
    loaded = [part["weights"][0] for part in parts if part["matrix"] == at + "kv_b_proj"]
    for actual, half in zip(loaded, "kv", strict=True):
        sample.assert_within_one_ulp(actual, halves[f"{at}{half}_b_proj.weight"].flatten(0, 1))


@pytest.fixture(scope="module")
def glm5(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("glm5"), "glm_moe_dsa")


@pytest.mark.parametrize(
    "keys", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}]
)
def test_other_ways_to_say_which_layers_have_an_indexer(glm5, tmp_path, keys):
    weights, config = sample.read_saved(glm5)
    config = {key: value for key, value in config.items() if key != "indexer_types"} | keys
    assert_parity(sample.save(tmp_path / "changed", weights, config), weights, config, tmp_path)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "first layer without an indexer"),
        ({"indexer_types": ["full"]}, "each of the 3 layers"),
        ({"index_topk_pattern": "FS", "indexer_types": None}, "F or S for each layer"),
        ({"mlp_layer_types": ["dense", "moe", "moe"]}, "sparse or dense"),
        ({"qk_rope_head_dim": 15}, "not even"),
        ({"index_head_dim": 8}, "less than the 16"),
        ({"index_topk": 0}, "from 1 to"),
        ({"q_lora_rank": 0}, "from 1 to"),
        ({"attention_bias": True}, "not supported"),
    ],
    ids=json.dumps,
)
def test_bad_key(glm5, tmp_path, keys, cause):
    folder = shutil.copytree(glm5, tmp_path / "model")
    loading.edit_json(folder / "config.json", keys)
    loading.assert_refused(folder, f"config.json: {next(iter(keys))} ", cause)
