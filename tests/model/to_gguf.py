"""Converts a Hugging Face checkpoint as llama.cpp does, with the gguf package's names and types."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH as ARCH
from gguf import GGMLQuantizationType as Type

Tensors = dict[str, torch.Tensor]

ARCHITECTURES = {
    "deepseek_v3": ARCH.DEEPSEEK2,
    "deepseek_v32": ARCH.GLM_DSA,  # whose tensors have the same names
    "gemma3_text": ARCH.GEMMA3,
    "gemma4_text": ARCH.GEMMA4,
    "glm4_moe": ARCH.GLM4_MOE,
    "glm4_moe_lite": ARCH.DEEPSEEK2,
    "glm_moe_dsa": ARCH.GLM_DSA,
    "gpt_oss": ARCH.GPT_OSS,
    "granite": ARCH.GRANITE,
    "granitemoe": ARCH.GRANITE_MOE,
    "llama": ARCH.LLAMA,
    "minimax_m2": ARCH.MINIMAXM2,
    "ministral3": ARCH.MISTRAL3,
    "mistral": ARCH.LLAMA,
    "mixtral": ARCH.LLAMA,
    "nemotron_h": ARCH.NEMOTRON_H,
    "nemotron_h_moe": ARCH.NEMOTRON_H_MOE,
    "qwen2": ARCH.QWEN2,
    "qwen3": ARCH.QWEN3,
    "qwen3_5_moe_text": ARCH.QWEN35MOE,
    "qwen3_5_text": ARCH.QWEN35,
    "qwen3_next": ARCH.QWEN3NEXT,
    "qwen3_moe": ARCH.QWEN3MOE,
}

# A config's keys, and the writer's call for each.
SETTERS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}

PAIRS_ROWS = (ARCH.LLAMA, ARCH.MISTRAL3, ARCH.GRANITE, ARCH.GRANITE_MOE, ARCH.NEMOTRON_H)
MIXTRAL_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

# Where each type keeps its F16 factors. The package reads these types but cannot write them.
FACTORS = {
    Type.Q2_K: slice(80, 84),
    Type.Q3_K: slice(108, 110),
    Type.Q4_K: slice(0, 4),
    Type.Q5_K: slice(0, 4),
    Type.Q6_K: slice(208, 210),
    Type.IQ4_NL: slice(0, 2),
    Type.IQ4_XS: slice(0, 2),
}


def quantize(weight: np.ndarray, kind: Type) -> np.ndarray:
    if kind not in FACTORS:
        return gguf.quantize(weight, kind)
    random = np.random.default_rng(weight.view(np.uint32).flat[0])
    values, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(weight.size // values, size_bytes), dtype=np.uint8)
    factors = blocks[:, FACTORS[kind]]
    factors[:] = (
        random.normal(0, 1e-3, (len(blocks), factors.shape[1] // 2))
        .astype(np.float16)
        .view(np.uint8)
    )
    return blocks.reshape(*weight.shape[:-1], -1)


def gemma4_keys(config: dict) -> tuple[dict, np.ndarray]:
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    overrides = {int(layer): keys for layer, keys in config["per_layer_config"].items()}
    layers = [config | overrides.get(layer, {}) for layer in range(len(slides))]
    full, sliding = (config["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
    size = layers[-1]["head_dim"]
    keys = {
        "sliding_window_pattern": slides,
        "head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "key_length": size,
        "key_length_swa": config["head_dim"],
        "rope_dimension_count": size,
        "rope_freq_base": full["rope_theta"],
        "rope_freq_base_swa": sliding["rope_theta"],
        "shared_kv_layers": config.get("num_kv_shared_layers", 0),
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
    }
    if config.get("use_double_wide_mlp"):
        shares = [layer >= len(slides) - keys["shared_kv_layers"] for layer in range(len(slides))]
        keys["feed_forward_length"] = [config["intermediate_size"] << each for each in shares]
    return keys, np.where(np.arange(size // 2) < size // 2 * full["partial_rotary_factor"], 1, 1e30)


def rope_keys(config: dict, head_size: int) -> tuple[dict, np.ndarray | None]:
    rope = config.get("rope_parameters", config)
    rope = rope.get("full_attention", rope)
    turning = int(head_size * rope.get("partial_rotary_factor", 1))
    keys = {"rope_freq_base": rope["rope_theta"], "rope_dimension_count": turning}
    if "kv_lora_rank" in config and "mscale_all_dim" in rope:
        keys["rope_scaling_yarn_log_mul"] = 0.1 * rope["mscale_all_dim"]
    if "llama_4_scaling_beta" in rope:
        keys["attn_temperature_scale"] = rope["llama_4_scaling_beta"]
        keys["rope_scaling_yarn_log_mul"] = rope.get("mscale_all_dim", 0.0)
    if rope.get("rope_type") == "linear":
        keys["rope_scaling_type"] = gguf.RopeScalingType.LINEAR
        keys["rope_scaling_factor"] = rope["factor"]
    if rope.get("rope_type") == "yarn":
        keys["rope_scaling_type"] = gguf.RopeScalingType.YARN
        keys["rope_scaling_factor"] = rope["factor"]
        keys["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
    if rope.get("rope_type") != "llama3":
        return keys, None
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return keys, 1 / ((1 - kept) / rope["factor"] + kept)


def sigmoid_keys(config: dict, layers: int) -> dict:
    """GLM's and MiniMax's, for tensors of this many layers."""
    keys = {"expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID, "block_count": layers}
    if "norm_topk_prob" in config:
        keys["expert_weights_norm"] = config["norm_topk_prob"]
    if layers > config["num_hidden_layers"]:
        keys["nextn_predict_layers"] = layers - config["num_hidden_layers"]
    return keys


def latent_keys(config: dict, split: bool) -> dict:
    """`split`: kv_b_proj is stored in two parts, as in all but early files."""
    latent, turning = config["kv_lora_rank"], config["qk_rope_head_dim"]
    sizes = {
        "key_length": config["qk_nope_head_dim"] + turning,
        "value_length": config["v_head_dim"],
    }
    keys = {"kv_lora_rank": latent, "q_lora_rank": config["q_lora_rank"]} | sizes
    keys["leading_dense_block_count"] = config.get("first_k_dense_replace", 1)
    if split:
        keys |= {f"{key}_mla": size for key, size in sizes.items()}
        keys |= {"key_length": latent + turning, "value_length": latent, "head_count_kv": 1}
    if "index_topk" in config:
        keys["indexer_head_count"] = config["index_n_heads"]
        keys["indexer_key_length"] = config["index_head_dim"]
        keys["indexer_top_k"] = config["index_topk"]
    if "indexer_types" in config:
        keys["attention.indexer.types"] = [kind == "full" for kind in config["indexer_types"]]
    return keys


def split_by_head(tensors: Tensors, config: dict) -> Tensors:
    """With views of each kv_b_proj: its keys' half, transposed, and its values'."""
    views = dict(tensors)
    for name in [name for name in tensors if "kv_b_proj" in name]:
        heads = views.pop(name).unflatten(0, (config["num_attention_heads"], -1))
        keys, values = heads.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
        views |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    return views


def regroup(tensors: Tensors, arch: ARCH) -> dict[str, Sequence[torch.Tensor]]:
    """Views of the tensors, with gate and up apart and each bank's experts together."""
    views = {}
    for name, tensor in sorted(tensors.items()):
        name = name.replace("language_model.", "").replace("correction_bias", "correction.bias")
        if match := re.fullmatch(r"(.*\.\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            part = MIXTRAL_PARTS.get(match[3], match[3])
            # Names come in alphabetical order, and no test has ten experts.
            views.setdefault(f"{match[1]}.mlp.experts.{part}.weight", []).append(tensor)
        elif name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                views[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = (
                    half
                )
        elif arch == ARCH.GPT_OSS and (
            match := re.fullmatch(r"(.*experts)\.(.*)_proj(_bias)?", name)
        ):
            rows, parts = tensor if match[3] else tensor.transpose(1, 2), match[2].split("_")
            for index, part in enumerate(parts):
                views[f"{match[1]}.{part}_proj.{'bias' if match[3] else 'weight'}"] = rows[
                    :, index :: len(parts)
                ]
        else:
            views[
                name
                if name.endswith((".weight", ".bias", ".ssm_a", ".ssm_d"))
                else name + ".weight"
            ] = tensor
    return views


def gguf_name(name: str, names: gguf.TensorNameMap) -> str:
    if match := re.fullmatch(r"model\.layers\.(\d+)\.router\.(per_expert_)?scale\.weight", name):
        return f"blk.{match[1]}.{'ffn_down_exps' if match[2] else 'ffn_gate_inp'}.scale"
    found = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
    assert found, name
    return found


def convert(
    path: Path,
    tensors: Tensors,
    config: dict,
    choose: Callable[[str], Type],
    *,
    extra=None,
    split=True,
    **options,
) -> Path:
    """Leaves the F32 `tensors` holding the weights as the gguf package reads them back."""
    config = config.get("text_config", config)
    arch = ARCHITECTURES[config["model_type"]]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    head_size = config.get("qk_rope_head_dim", head_size)
    keys, divisors = gemma4_keys(config) if arch == ARCH.GEMMA4 else rope_keys(config, head_size)
    layers = len({found[1] for name in tensors if (found := re.search(r"layers\.(\d+)", name))})
    if arch in (ARCH.GLM4_MOE, ARCH.MINIMAXM2, ARCH.DEEPSEEK2, ARCH.GLM_DSA):
        keys |= sigmoid_keys(config, layers)
    if "kv_lora_rank" in config:
        keys |= latent_keys(config, split)
        tensors = split_by_head(tensors, config) if split else tensors
    is_v32 = config["model_type"] == "deepseek_v32"  # newer than the package
    writer = gguf.GGUFWriter(
        path, "deepseek32" if is_v32 else gguf.MODEL_ARCH_NAMES[arch], **options
    )
    common = {setter: config[key] for key, setter in SETTERS.items() if config.get(key)}
    for setter, value in (common | keys | (extra or {})).items():
        if "." in setter:  # a list that the package has no call for
            writer.add_array(f"{writer.arch}.{setter}", value)
        else:
            getattr(writer, f"add_{setter}")(value)
    if divisors is not None:
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))

    names = gguf.get_tensor_name_map(arch, layers)
    for source, view in regroup(tensors, arch).items():
        name = gguf_name(source, names)
        weight = (torch.stack(view) if isinstance(view, list) else view).contiguous().numpy()
        is_matrix = weight.ndim > 1 and name.endswith(".weight") and "ffn_gate_inp" not in name
        kind = choose(name) if is_matrix else Type.F32
        stored = quantize(weight.copy(), kind)
        decoded = torch.from_numpy(gguf.dequantize(stored, kind))
        for target, values in (
            zip(view, decoded, strict=True) if isinstance(view, list) else [(view, decoded)]
        ):
            target.copy_(values)
        if arch == ARCH.GEMMA3 and name.endswith("norm.weight"):
            stored = stored + 1
        if arch in PAIRS_ROWS and re.search(r"attn_[qk]\.", name):
            stored = (
                stored.reshape(-1, 2, head_size // 2, *stored.shape[1:])
                .swapaxes(1, 2)
                .reshape(stored.shape)
            )
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
