"""Models with recurrent layers in the formats that they are published in, against transformers."""

import re

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.model import sample, to_gguf
from tests.model.parity_test import assert_parity, convert_with_mlx, mlx_bits
from tests.model.schemes import SCHEMES, Tensors, mlx
from tests.oracle.families import FAMILIES, make_mtp, write_family
from tests.parity.compare import ON_CPU, as_option, sheaf

FP8_PARTS = r"self_attn|in_proj_(qkv|z)|out_proj"
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
# GGUF has no keys for dense layers or for weights that are not renormalized.
GGUF_CHANGES = {"qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True, "layer_types": None}}
GGUF_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def assert_drafts_for_itself(checkpoint) -> None:
    """A drafter that is named must load, where `auto` would fall back on lookup."""
    generate = ["generate", checkpoint, *as_option([2, 3]), "--temperature", 0, "--max-tokens", 6]
    drafted, plain = (sheaf(*generate, "--draft", each)["tokens"] for each in (checkpoint, "none"))
    assert drafted == plain if ON_CPU else drafted[0] == plain[0]  # A GPU may part at a near tie.


@pytest.mark.parametrize(
    ("case", "choices"),
    [
        ("qwen3_5_moe", {FP8_PARTS + "|_proj$": "fp8_block_bf16_scales"}),
        ("qwen3_next", {FP8_PARTS + "|_proj$": "fp8_block"}),
        ("qwen3_5_moe", {FP8_PARTS: "modelopt_fp8_tensor", "_proj$|lm_head": "modelopt_nvfp4"}),
        ("qwen3_5", {FP8_PARTS + "|_proj$": "gptq_4_act_order"}),
        ("qwen3_5", {FP8_PARTS + "|_proj$": "awq"}),
        ("qwen3_next", {"_proj|expert_gate": "compressed_packed4_act_order"}),
        ("nemotron_h_moe", {"in_proj|out_proj": "modelopt_fp8_tensor", "_proj$": "modelopt_nvfp4"}),
        ("nemotron_h_moe", {"(?<!in)_proj$": "awq"}),
        ("gemma4_shared", {"_proj$|projection$|input_gate": "compressed_fp8_channel"}),
        ("gemma4_shared", {"_proj$|projection$|input_gate": "gptq_4_act_order"}),
    ],
)
def test_quantized_hybrid(tmp_path, case, choices):
    def choose(module):
        return next((SCHEMES[s] for parts, s in choices.items() if re.search(parts, module)), None)

    weights, config = sample.read_saved(write_family(tmp_path, case))
    stored, decoded = sample.quantize_all(weights, choose)
    if "qwen" in case:
        stored |= sample.quantize_all(make_mtp(weights, config.get("text_config", config)), choose)[
            0
        ]
    settings = MIXED if len(choices) > 1 else SCHEMES[next(iter(choices.values()))].settings
    folder = sample.save(tmp_path / "quantized", stored, config, settings)
    assert_parity(folder, decoded, config, tmp_path)
    if "qwen" in case:
        assert_drafts_for_itself(folder)


@pytest.mark.parametrize("case", ["qwen3_5_moe", "qwen3_next", "nemotron_h_moe"])
def test_hybrid_mlx(tmp_path, case):
    """mlx-lm adds the 1 to Qwen's norms, and makes every fourth layer full attention."""
    changes = {"layer_types": None} if case == "qwen3_next" else {}
    if text := FAMILIES[case][2].get("text_config"):
        changes = {"text_config": text | {"layer_types": None}}
    weights, config = sample.read_saved(write_family(tmp_path, case, **changes))
    if text:  # Qwen publishes its experts fused.
        fused = {name: tensor for name, tensor in weights.items() if ".experts." not in name}
        for name in [name for name in weights if name.endswith(".experts.0.up_proj.weight")]:
            at = name.removesuffix("0.up_proj.weight")
            for bank in ("gate_up", "down"):
                fused[f"{at}{bank}_proj"] = torch.stack(
                    [
                        torch.cat([weights[f"{at}{i}.{n}_proj.weight"] for n in bank.split("_")])
                        for i in range(text["num_experts"])
                    ]
                )
        sample.save(tmp_path, fused, config)
    convert_with_mlx(
        tmp_path,
        config,
        config.get("rope_parameters", {}) | config | {"model_type": FAMILIES[case][0]},
    )
    for name, weight in weights.items():
        if "qwen" in case and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            weight.copy_((weight + 1).bfloat16().float() - 1)
        elif weight.dim() == 2 and not re.search("visual|mixer.gate", name):
            weight.copy_(mlx(mlx_bits(name.removesuffix(".weight")), 32).quantize(weight)[1])
        else:
            weight.copy_(weight.bfloat16())
    assert_parity(tmp_path / "mlx", weights, config, tmp_path)


def rearrange(tensors: Tensors, config: dict, joined: bool) -> Tensors:
    """Moves rows and columns as llama.cpp's converter does."""
    keys, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // keys
    moved = {}
    for name, tensor in tensors.items():
        if "in_proj_qkvz" in name:
            sizes = [size, size, group * size, group * size]
            *qkv, z = (
                part.flatten(0, 1) for part in tensor.unflatten(0, (keys, -1)).split(sizes, 1)
            )
            moved |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
            continue
        if config["model_type"] != "qwen3_next" and re.search(r"linear_attn\.(?!norm)", name):
            axis, first = (
                int("out_proj" in name),
                2 * keys * size * bool(re.search("qkv|conv", name)),
            )
            kept, values = tensor.tensor_split([first], axis)
            values = values.unflatten(axis, (keys, group, -1)).transpose(axis, axis + 1)
            tensor = torch.cat([kept, values.flatten(axis, axis + 2)], axis)
        moved[name] = tensor.squeeze()
    for name in [name for name in moved if joined and "in_proj_qkv" in name]:
        layer = re.search(r"layers\.(\d+)", name)[1]
        for both, parts in {"attn_qkv_gate": ("qkv", "z"), "ssm_beta_alpha": "ba"}.items():
            halves = [moved.pop(name.replace("qkv", part)) for part in parts]
            moved[f"blk.{layer}.{both}.weight"] = torch.cat(halves)
    return moved


def ssm_keys(text: dict) -> dict:
    return {
        "ssm_conv_kernel": text["linear_conv_kernel_dim"],
        "ssm_state_size": text["linear_key_head_dim"],
        "ssm_group_count": text["linear_num_key_heads"],
        "ssm_time_step_rank": text["linear_num_value_heads"],
        "ssm_inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
        "full_attention_interval": 4,
    }


def as_stored(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    if match := re.search(r"(\d+)\.linear_attn\.A_log", name):
        return f"blk.{match[1]}.ssm_a", -tensor.exp()
    offset = name.endswith("norm.weight") and "linear_attn" not in name
    return name.replace("dt_bias", "dt_proj.bias"), tensor + offset


@pytest.mark.parametrize(
    ("case", "joined"), [("qwen3_5", True), ("qwen3_5_moe", False), ("qwen3_next", False)]
)
def test_hybrid_gguf(tmp_path, case, joined):
    weights, config = sample.read_saved(write_family(tmp_path, case, **GGUF_CHANGES.get(case, {})))
    text = config.get("text_config", config)
    names = [name for name in weights if "visual" not in name]
    numbers = torch.cat([weights[name].flatten() for name in names])
    places = torch.arange(len(numbers)).split([weights[name].numel() for name in names])
    places = {name: own.view_as(weights[name]) for name, own in zip(names, places, strict=True)}
    moved = rearrange(places, text, joined)
    stored = dict(as_stored(name, numbers[own]) for name, own in moved.items())
    layers = text["num_hidden_layers"]
    for name, tensor in make_mtp(weights, text).items():
        module = name.removeprefix("mtp.").removesuffix(".weight")
        name = name.replace("mtp.layers.0", f"model.layers.{layers}")
        if module in GGUF_MTP_NAMES:
            name = f"blk.{layers}.nextn.{GGUF_MTP_NAMES[module]}.weight"
        stored |= [as_stored(name, tensor)]
    keys = ssm_keys(text) | {"block_count": layers + 1, "nextn_predict_layers": 1}
    if "shared_expert_intermediate_size" in text:
        keys["expert_shared_feed_forward_length"] = text["shared_expert_intermediate_size"]
    if case != "qwen3_next":
        keys["attention.recurrent_layers"] = ["linear" in k for k in [*text["layer_types"], "full"]]
    mix = {"attn_qkv": Type.Q5_1, "attn_gate": Type.Q4_0, "ssm_conv1d": Type.F32}
    file = to_gguf.convert(
        tmp_path / "model.gguf",
        stored,
        config,
        lambda name: mix.get(name.split(".")[-2], Type.Q8_0),
        extra=keys,
    )
    for name, own in moved.items():
        if own.dim() > 1:
            numbers[own] = stored[name]
    assert_parity(file, weights | {name: numbers[places[name]] for name in names}, config, tmp_path)
    assert_drafts_for_itself(file)


@pytest.mark.parametrize("case", ["nemotron_h", "nemotron_h_latent"])
def test_nemotron_gguf(tmp_path, case):
    weights, config = sample.read_saved(write_family(tmp_path, case))
    stored = {}
    for name, tensor in weights.items():
        if match := re.search(r"(\d+)\.mixer\.(A_log|D)$", name):
            is_rate = match[2] == "A_log"
            name = f"blk.{match[1]}.ssm_{'a' if is_rate else 'd'}"
            tensor = (-tensor.exp() if is_rate else tensor)[:, None]
        elif name.endswith("mixer.norm.weight"):
            tensor = tensor.view(config["n_groups"], -1)
        elif "conv1d" in name:
            tensor = tensor.squeeze()
        elif ".experts." in name:
            name = name.replace("backbone", "model")
        stored[name.replace("dt_bias", "dt_proj.bias")] = tensor
    kinds = config["layers_block_type"]
    widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
    keys = {
        "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        "head_count_kv": [config["num_key_value_heads"] * ("full" in kind) for kind in kinds],
        "layer_norm_rms_eps": config["layer_norm_epsilon"],
        "ssm_conv_kernel": config["conv_kernel"],
        "ssm_state_size": config["ssm_state_size"],
        "ssm_group_count": config["n_groups"],
        "ssm_time_step_rank": config["mamba_num_heads"],
        "ssm_inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
    }
    changes = {"num_hidden_layers": len(kinds), "rope_theta": 1e4}
    if "moe" in kinds:
        changes["model_type"] = "nemotron_h_moe"
        keys["expert_shared_feed_forward_length"] = config["moe_shared_expert_intermediate_size"]
        keys["expert_weights_norm"] = config["norm_topk_prob"]
        keys["moe_latent_size"] = config["moe_latent_size"]
    else:
        changes["n_routed_experts"] = 0
    file = to_gguf.convert(
        tmp_path / "model.gguf",
        stored,
        config | changes,
        lambda name: Type.F32 if re.search("ssm_(conv|norm)", name) else Type.Q8_0,
        extra=keys,
    )
    assert_parity(file, weights, config, tmp_path)
