"""Whole quantized models, against transformers on the weights that their producers read back."""

import json
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx_lm.utils
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.model import loading, sample, schemes, to_gguf
from tests.model.schemes import SCHEMES, Tensors
from tests.oracle.families import write_family
from tests.oracle.tiny import VOCABULARY
from tests.parity import compare
from tests.parity.compare import BINARY, random_tokens
from tools.synthetic.gemma4 import TINY

TOKENS = random_tokens(100, VOCABULARY)  # twice the windows


def assert_parity(checkpoint: Path, decoded: Tensors, config: dict, scratch: Path) -> None:
    folder = sample.save(scratch / "decoded", decoded, config)
    compare.assert_parity(folder, TOKENS, converted=checkpoint)


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        ("qwen3", "fp8_block"),
        ("qwen2", "awq"),
        ("qwen3_moe", "gptq_4_act_order"),
        ("mixtral", "compressed_packed4_asymmetric"),
        ("mistral", "compressed_packed4_act_order"),
        ("gemma4_dense", "compressed_fp8_channel"),
        ("glm4_moe", "compressed_fp8_channel"),
        ("glm4_moe", "modelopt_nvfp4"),
        ("glm4_moe_air", "awq"),
        ("deepseek_v32", "fp8_block"),
        ("deepseek_v3", "awq"),
        ("glm_moe_dsa", "modelopt_nvfp4"),
        ("glm4_moe_lite", "gptq_4_act_order"),
        ("minimax_m2", "fp8_block"),
        ("minimax_m2", "gptq_4_v2"),
    ],
)
def test_quantized(tmp_path, case, scheme):
    weights, config = sample.read_saved(write_family(tmp_path, case))
    stored, decoded = sample.quantize_all(weights, lambda _: SCHEMES[scheme])
    folder = sample.save(tmp_path / "quantized", stored, config, SCHEMES[scheme].settings)
    assert_parity(folder, decoded, config, tmp_path)


@pytest.mark.parametrize("scheme", ["gpt_oss_mxfp4", "modelopt_nvfp4"])
def test_gpt_oss_banks(tmp_path, scheme):
    weights, config = sample.read_saved(write_family(tmp_path, "gpt_oss"))
    stored = sample.quantize_transposed_banks(weights, SCHEMES[scheme])
    folder = sample.save(tmp_path / "quantized", stored, config, SCHEMES[scheme].settings)
    assert_parity(folder, weights, config, tmp_path)


@pytest.mark.parametrize("layout", ["experts.{}", "moe.{}", "moe.experts.N"])
@pytest.mark.parametrize("scheme", ["compressed_packed4_asymmetric", "compressed_fp8_channel"])
def test_gemma_banks(tmp_path, layout, scheme):
    """A fused bank's tensors are named as `gate_up_proj_packed` and `gate_up_proj_scale`."""
    weights, config = sample.read_saved(write_family(tmp_path, "gemma4_moe"))
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        layer, bank = name.split("experts.")
        parts = bank.split("_")[:-1] if layout.endswith("N") else [bank]
        experts = [
            [SCHEMES[scheme].quantize(rows) for rows in expert.chunk(len(parts))]
            for expert in stored.pop(name)
        ]
        weights[name] = torch.stack([torch.cat([each[1] for each in own]) for own in experts])
        for suffix in experts[0][0][0]:
            if not layout.endswith("N"):
                key = layer + layout.format(bank) + suffix.removeprefix("weight")
                stored[key] = torch.stack([own[0][0][suffix] for own in experts])
                continue
            for index, own in enumerate(experts):
                for part, (tensors, _) in zip(parts, own, strict=True):
                    stored[f"{layer}moe.experts.{index}.{part}_proj.{suffix}"] = tensors[suffix]
    folder = sample.save(tmp_path / "quantized", stored, config, SCHEMES[scheme].settings)
    assert_parity(folder, weights, config, tmp_path)


CASES = [
    "gemma4_moe",
    "gemma4_dense",
    "gemma4_shared",
    "llama_f32",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite_moe",
    "gpt_oss",
    "mistral",
    "glm4_moe",
    "minimax_m2",
]


def for_mlx(config: dict) -> dict:
    """Adds the older keys that mlx-lm needs to build the model."""
    text = config.get("text_config", config)
    older = {"head_dim": text["hidden_size"] // text["num_attention_heads"]}
    older |= {
        "rope_theta": text["rope_parameters"].get("rope_theta"),
        "num_experts": text.get("num_local_experts"),
    }
    if text["model_type"] in ("glm4_moe", "minimax_m2"):
        older |= {"rope_scaling": None, "rotary_dim": 16, "shared_intermediate_size": 0}
    older |= {
        "global_head_dim": TINY.global_head_dim,
        "num_global_key_value_heads": TINY.num_global_key_value_heads,
    }
    return older | config | {"text_config": older | text, "vocab_size": VOCABULARY}


def mlx_bits(module: str) -> int:
    return 8 if module.endswith((".gate", "router", "router.layer", "router.proj")) else 5


def convert_with_mlx(folder: Path, config: dict, for_loading: dict) -> None:
    """Into the subfolder mlx."""
    model, _ = mlx_lm.utils.load_model(folder, model_config=for_loading)
    model.set_dtype(mx.bfloat16)
    model, written = mlx_lm.utils.quantize_model(
        model,
        config,
        32,
        5,
        quant_predicate=lambda module, _: {"group_size": 32, "bits": mlx_bits(module)},
    )
    mlx_lm.utils.save_model(folder / "mlx", model)
    mlx_lm.utils.save_config(written, folder / "mlx" / "config.json")


@pytest.mark.parametrize("case", CASES)
def test_mlx(tmp_path, case):
    """mlx-lm itself renames, regroups and quantizes. It takes gpt-oss only with MXFP4 experts."""
    weights, config = sample.read_saved(write_family(tmp_path, case))
    if case == "gpt_oss":
        scheme = SCHEMES["gpt_oss_mxfp4"]
        stored = sample.quantize_transposed_banks(weights, scheme)
        sample.save(tmp_path, stored, config, scheme.settings)
    convert_with_mlx(tmp_path, config, for_mlx(config))

    for name, weight in weights.items():
        is_glm_router = case == "glm4_moe" and name.endswith("mlp.gate.weight")  # never quantized
        if weight.dim() == 1 or name.endswith("bias") or is_glm_router:
            weight.copy_(weight.bfloat16())
        elif weight.dim() == 2 or case != "gpt_oss":
            weight.copy_(
                schemes.mlx(mlx_bits(name.removesuffix(".weight")), 32).quantize(weight)[1]
            )
    assert_parity(tmp_path / "mlx", weights, config, tmp_path)


@pytest.mark.parametrize("case", [*CASES, "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"])
def test_gguf(tmp_path, case):
    weights, config = sample.read_saved(write_family(tmp_path, case))
    if case == "qwen2":  # GGUF has no keys for its window
        config |= {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
    mix = {
        "attn_q": Type.Q4_0,
        "attn_k": Type.Q5_1,
        "attn_v": Type.F16,
        "ffn_down_exps": Type.MXFP4,
    }
    file = to_gguf.convert(
        tmp_path / "model.gguf",
        weights,
        config,
        lambda name: mix.get(name.split(".")[-2], Type.Q8_0),
    )
    assert_parity(file, weights, config, tmp_path)


def generate(checkpoint: Path, *options: str) -> tuple[list[int], str]:
    """Its tokens and its log."""
    usual = ["--prompt-ids=5,6,7", "--max-tokens=12", "--seed=1", "--rank-timeout=60", "--json"]
    command = [BINARY, "generate", checkpoint, *usual, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)["tokens"], done.stderr


@pytest.mark.parametrize("case", ["glm4_moe_air", "deepseek_v32"])
def test_with_an_mtp_layer(tmp_path, case):
    """transformers saves no such layer, so it is a copy of the last, as published ones resemble."""
    weights, config = sample.read_saved(write_family(tmp_path, case))
    last = {name: weight for name, weight in weights.items() if ".layers.1." in name}
    stored = weights | {name.replace("layers.1", "layers.2"): t.clone() for name, t in last.items()}
    stored["model.layers.2.eh_proj.weight"] = torch.ones(96, 192)
    for norm in "enorm", "hnorm", "shared_head.norm":
        stored[f"model.layers.2.{norm}.weight"] = torch.ones(96)
    folder = sample.save(tmp_path / "whole", stored, config)
    file = to_gguf.convert(tmp_path / "model.gguf", stored, config, lambda _: Type.F32)
    for checkpoint in (folder, file):
        assert_parity(checkpoint, weights, config, tmp_path)
        drafted, log = generate(checkpoint, "--devices=cpu,cpu,cpu")
        assert drafted == generate(checkpoint, "--devices=cpu", "--draft=none")[0]
        assert "MTP layer is of no use" not in log
    del stored["model.layers.2.eh_proj.weight"]
    file = to_gguf.convert(tmp_path / "lacking.gguf", stored, config, lambda _: Type.F32)
    assert "nextn.eh_proj.weight is missing" in generate(file, "--devices=cpu")[1]
    loading.edit_json(folder / "config.json", {"num_nextn_predict_layers": 0})
    loading.assert_refused(folder, "model.layers.2.", "no use for it")


def test_minimax_with_its_own_key_for_rope(tmp_path):
    """Its published configs have rotary_dim, which transformers does not read."""
    weights, config = sample.read_saved(write_family(tmp_path, "minimax_m2"))
    published = {key: value for key, value in config.items() if key != "rope_parameters"}
    published.pop("partial_rotary_factor", None)
    published |= {"rope_theta": config["rope_parameters"]["rope_theta"], "rotary_dim": 16}
    assert_parity(
        sample.save(tmp_path / "published", weights, published), weights, config, tmp_path
    )
