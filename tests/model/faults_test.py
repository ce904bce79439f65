"""Faults that other loaders have had, and damage that only a quantized checkpoint can have."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader

from tests.model import loading, sample, to_gguf
from tests.model.sample import BANK, CONFIG, EXPERTS, LAYER, WIDTH
from tests.model.schemes import E4M3, SCHEMES
from tests.oracle.families import write_family

QUERY = LAYER + "self_attn.q_proj"
NVFP4 = SCHEMES["modelopt_nvfp4"]


def quantized(scheme, skip=()):
    return sample.quantize_all(
        sample.random_weights(), lambda name: None if name.endswith(skip) else scheme
    )


@pytest.mark.parametrize("factor", [10, 0.1], ids=["gate_larger", "up_larger"])
def test_gate_and_up_keep_their_own_global_scales(tmp_path, factor):
    weights = sample.random_weights()
    for expert in range(EXPERTS):
        weights[f"{BANK}{expert}.gate_proj.weight"] = (
            weights[f"{BANK}{expert}.up_proj.weight"] * factor
        )
    stored, decoded = sample.quantize_all(weights, lambda _: NVFP4)
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, NVFP4.settings), decoded)


def test_activation_scales_may_be_missing_or_zero(tmp_path):
    stored, decoded = quantized(NVFP4)
    del stored[BANK + "0.down_proj.input_scale"]
    stored[BANK + "1.down_proj.input_scale"] = torch.zeros(())
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, NVFP4.settings), decoded)


def test_subnormal_block_scales_are_kept(tmp_path):
    stored, decoded = quantized(NVFP4)
    scales = torch.randint(1, 8, (WIDTH, WIDTH // 16), dtype=torch.uint8)
    stored[QUERY + ".weight"].fill_(0x22)  # codes of 1
    stored |= {
        QUERY + ".weight_scale": scales.view(E4M3),
        QUERY + ".weight_scale_2": torch.ones(()),
    }
    decoded[QUERY + ".weight"] = scales.repeat_interleave(16, 1) * 2.0**-9
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, NVFP4.settings), decoded)


@pytest.mark.parametrize("scheme", ["modelopt_nvfp4", "fp8_block_e5m2"])
def test_transposed_banks_with_a_square_matrix(tmp_path, scheme):
    """No shape shows which way round the down projection and its scales lie."""
    weights, config = sample.read_saved(write_family(tmp_path, "gpt_oss"))
    stored = sample.quantize_transposed_banks(weights, SCHEMES[scheme])
    parts = loading.decode(sample.save(tmp_path, stored, config, SCHEMES[scheme].settings))
    gate, up, down = (part["weights"] for part in parts if part["matrix"].startswith(BANK))
    sample.assert_within_one_ulp(gate, weights[BANK + "gate_up_proj"].mT[:, ::2])
    sample.assert_within_one_ulp(up, weights[BANK + "gate_up_proj"].mT[:, 1::2])
    sample.assert_within_one_ulp(down, weights[BANK + "down_proj"].mT)


def test_part_of_qkv_is_excluded(tmp_path):
    stored, decoded = quantized(NVFP4, skip=("q_proj", "v_proj"))
    settings = NVFP4.settings | {"ignore": ["q_proj", "v_proj"]}
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, settings), decoded)


def test_exclusions_have_another_prefix_than_the_tensors(tmp_path):
    stored, decoded = quantized(SCHEMES["quark_mxfp4"], skip=("o_proj", "lm_head"))
    stored = {"language_model." + name: tensor for name, tensor in stored.items()}
    stored["vision_tower.patch.weight"] = torch.ones(3, 3)
    settings = {
        "quant_method": "quark",
        "exclude": ["model.language_model.layers.0.self_attn.o_proj"],
    }
    sample.assert_loads_as(
        sample.save(tmp_path, stored, {"text_config": CONFIG}, settings), decoded
    )


@pytest.mark.parametrize(
    "name", ["k_scale", "k_proj.k_scale", "v_proj.output_scale", "qkv_proj.v_scale", "kv_scale"]
)
def test_kv_scales_are_known_in_every_spelling(tmp_path, name):
    weights = sample.random_weights() | {f"{LAYER}self_attn.{name}": torch.full((1,), 0.3)}
    sample.assert_loads_as(sample.save(tmp_path, weights, CONFIG), weights)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
def test_block_scales_are_known_by_their_shape(tmp_path, name):
    stored, decoded = quantized(SCHEMES["fp8_block"])
    stored = {key.replace("weight_scale_inv", name): tensor for key, tensor in stored.items()}
    sample.assert_loads_as(
        sample.save(tmp_path, stored, CONFIG, SCHEMES["fp8_block"].settings), decoded
    )


def test_gptq_v2_is_obeyed_in_a_side_file(tmp_path):
    scheme = SCHEMES["gptq_4_v2"]
    stored, decoded = quantized(scheme)
    (tmp_path / "quantize_config.json").write_text(json.dumps(scheme.settings))
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG), decoded)


def test_asymmetric_experts_with_unpacked_zero_points(tmp_path):
    scheme = SCHEMES["compressed_packed4_asymmetric"]
    stored, decoded = quantized(scheme)
    for name in [name for name in stored if name.startswith(BANK) and name.endswith("zero_point")]:
        fields = stored[name][:, None] >> 4 * torch.arange(8)[:, None] & 15
        stored[name] = (fields.flatten(0, 1) - 8).to(torch.int8)
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, scheme.settings), decoded)


def test_gguf_norms_of_gemma_4_get_no_shift(tmp_path):
    weights, config = sample.read_saved(write_family(tmp_path, "gemma4_dense"))
    file = to_gguf.convert(tmp_path / "model.gguf", weights, config, lambda _: Type.F32)
    assert loading.describe(file)["final_norm"] == weights["model.norm.weight"].tolist()


@pytest.mark.parametrize("kind", [Type.Q4_1, Type.MXFP4])
def test_gguf_rows_of_llama_move_with_their_scales(tmp_path, kind):
    weights, config = sample.read_saved(write_family(tmp_path, "llama_f16"))
    file = to_gguf.convert(tmp_path / "model.gguf", weights, config, lambda _: kind)
    for part, name in zip(loading.decode(file)[1:4], "qkv", strict=True):
        sample.assert_within_one_ulp(
            part["weights"][0], weights[f"{LAYER}self_attn.{name}_proj.weight"]
        )


def poisoned(tensor):
    """Sets all the bits of the last value, which is NaN in every type."""
    tensor = tensor.contiguous().clone()
    tensor.view(-1)[-1:].view(torch.uint8).fill_(255)
    return tensor


def missing(_):
    return None


@pytest.mark.parametrize(
    ("scheme", "suffix", "damage", "cause"),
    [
        ("modelopt_nvfp4", "weight_scale", poisoned, "not finite"),
        ("modelopt_nvfp4", "weight_scale_2", poisoned, "not finite"),
        ("compressed_nvfp4", "weight_global_scale", torch.zeros_like, "not finite"),
        ("compressed_mxfp4", "weight_scale", poisoned, "not finite"),
        ("fp8_block", "weight_scale_inv", poisoned, "not finite"),
        ("mlx_4", "biases", poisoned, "not finite"),
        ("awq", "scales", poisoned, "not finite"),
        ("modelopt_nvfp4", "weight_scale", missing, "missing"),
        ("modelopt_nvfp4", "weight_scale_2", missing, "missing"),
        ("fp8_tensor", "weight_scale", missing, "missing"),
        ("mlx_4", "scales", missing, "missing"),
        ("mlx_4", "biases", missing, "missing"),
        ("gpt_oss_mxfp4", "scales", missing, "missing"),
        ("gptq_4", "qzeros", missing, "missing"),
        ("gptq_4_act_order", "g_idx", missing, "missing"),
        ("compressed_packed4_asymmetric", "weight_zero_point", missing, "missing"),
        ("fp8_block", "weight_scale_inv", lambda scale: scale[:1, :1], "calls for [2, 2]"),
        ("compressed_packed4", "weight_scale", lambda scale: scale[:, :1], "calls for [256, 2]"),
        ("mlx_4", "weight", lambda codes: codes[:, :24], "does not hold 256 inputs"),
        ("modelopt_nvfp4", "weight_scale", torch.Tensor.half, "type F16"),
        ("gptq_4", "qzeros", lambda zeros: zeros + 0x11111111, "should be gptq_v2"),
        ("gptq_4", "g_idx", torch.zeros_like, "groups of 128"),
        ("gptq_4", "g_idx", lambda groups: groups + 1, "groups of 128"),
        ("gptq_4", "bias", torch.ones_like, "no use for it"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(WIDTH), "no use for it"),
        ("bf16", "weight_scale", lambda _: torch.ones(1), "no use for it"),
    ],
)
def test_damaged_module(tmp_path, scheme, suffix, damage, cause):
    stored, _ = sample.quantize_all(
        sample.random_weights(), lambda name: name == QUERY and SCHEMES[scheme]
    )
    name = f"{QUERY}.{suffix}"
    if (damaged := damage(stored.pop(name, None))) is not None:
        stored[name] = damaged
    folder = sample.save(tmp_path, stored, CONFIG, SCHEMES[scheme].settings)
    loading.assert_refused(folder, str(folder), name, cause)


@pytest.mark.parametrize(
    ("scheme", "change", "cause"),
    [
        ("awq", {"version": "gemv"}, "version is gemv"),
        ("gptq_4", {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ("bf16", {"quant_method": "bitsandbytes"}, "quant_method bitsandbytes"),
        ("compressed_int8", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed_int8", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
    ],
)
def test_unsupported_settings(tmp_path, scheme, change, cause):
    stored, _ = quantized(SCHEMES[scheme])
    sample.save(tmp_path, stored, CONFIG, SCHEMES[scheme].settings | change)
    loading.assert_refused(tmp_path, "config.json", cause)


def test_experts_of_a_bank_must_be_alike(tmp_path):
    stored, _ = quantized(NVFP4, skip=("1.up_proj",))
    loading.assert_refused(
        sample.save(tmp_path, stored, CONFIG), BANK + "1.up_proj", "the first expert"
    )


def write_gguf(folder, **options):
    return to_gguf.convert(
        folder / "model.gguf", sample.random_weights(), CONFIG, lambda _: Type.Q4_K, **options
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF\3", b"GGUF\1", "version 1"),
        (b"GGUF", b"GGML", "neither a GGUF file"),
        (b"qwen3moe", b"deepseek", "general.architecture is deepseek"),
        (
            b"\x0c\0\0\0" + bytes(8),
            b"\x15\0\0\0" + bytes(8),
            "output.weight: type IQ3_S is not supported",
        ),
        (b"\x0c\0\0\0" + bytes(8), b"\x63\0\0\0" + bytes(8), "output.weight: unknown type 99"),
        (b"attn_q_norm", b"attn_x_norm", "q_norm.weight is missing"),
    ],
)
def test_damaged_gguf(tmp_path, old, new, cause):
    file = write_gguf(tmp_path)
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    loading.assert_refused(file, "model.gguf", cause)


def test_gguf_with_an_infinite_scale(tmp_path):
    file = write_gguf(tmp_path)
    tensor = next(t for t in GGUFReader(file, "r+").tensors if t.name == "blk.0.ffn_up_exps.weight")
    tensor.data[-1, -1, 2:4] = np.array([np.inf], np.float16).view(np.uint8)
    loading.assert_refused(file, "model.gguf", tensor.name, "not finite")


def test_gguf_parts_that_are_cut_short_or_missing(tmp_path):
    write_gguf(tmp_path, split_max_tensors=6)
    first, second, _ = sorted(tmp_path.iterdir())
    second.write_bytes(second.read_bytes()[:-40])
    loading.assert_refused(first, second.name, "tensor blk.0.", "truncated")
    second.unlink()
    loading.assert_refused(first, second.name, "No such file")
    loading.assert_refused(first.rename(tmp_path / "alone.gguf"), "alone.gguf", "split.count 3")


def test_gguf_generation_keys(tmp_path):
    extra = {
        "token_list": ["a", "<|im_end|>", "<|endoftext|>", "</s>"],
        "token_types": [1, 3, 3, 1],
        "eos_token_id": 2,
        "sampling_temp": 0.5,
        "sampling_top_k": 20,
    }
    found = loading.describe(write_gguf(tmp_path, extra=extra))
    assert found["end_tokens"] == [2, 1]
    assert (found["sampling"]["temperature"], found["sampling"]["top_k"]) == (0.5, 20)
