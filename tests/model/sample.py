"""A small Qwen3-MoE with a matrix in every role, written in any scheme and checked when loaded."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.model import loading
from tests.model.schemes import Scheme, Tensors

WIDTH, VOCABULARY, EXPERTS, KEY_ROWS = 256, 200, 2, 64
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 1,
}
LAYER = "model.layers.0."
BANK = LAYER + "mlp.experts."

# The modules of each role, in the order in which the parts are loaded.
ROLES = {
    "embedding": [["model.embed_tokens"]],
    "qkv": [[f"{LAYER}self_attn.{part}_proj"] for part in "qkv"],
    "projection": [[LAYER + "self_attn.o_proj"]],
    "experts": [
        [f"{BANK}{e}.{part}_proj" for e in range(EXPERTS)] for part in ("gate", "up", "down")
    ],
    "router": [[LAYER + "mlp.gate"]],
    "head": [["lm_head"]],
}
ROWS = {
    "embed_tokens": VOCABULARY,
    "lm_head": VOCABULARY,
    "k_proj": KEY_ROWS,
    "v_proj": KEY_ROWS,
    "gate": EXPERTS,
}


def random_weights() -> Tensors:
    """Each matrix has a size and a mean of its own, so that no two can share a scale unnoticed."""
    torch.manual_seed(0)
    tensors = {"model.norm.weight": torch.ones(WIDTH)}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"{LAYER}{norm}.weight"] = torch.ones(WIDTH)
    for part in "qk":
        tensors[f"{LAYER}self_attn.{part}_norm.weight"] = torch.ones(KEY_ROWS)
    for module in (module for parts in ROLES.values() for part in parts for module in part):
        rows = ROWS.get(module.rpartition(".")[2], WIDTH)
        tensors[module + ".weight"] = (torch.randn(rows, WIDTH) + torch.randn(1)) * (
            0.02 + torch.rand(1)
        )
    return tensors


def quantize_all(
    weights: Tensors, choose: Callable[[str], Scheme | None]
) -> tuple[Tensors, Tensors]:
    """The tensors to store, and those that they stand for. Routers and vectors stay as they are."""
    stored, decoded = {}, {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        is_matrix = (
            weight.dim() == 2 and module != name and not module.endswith((".gate", "router"))
        )
        scheme = choose(module) if is_matrix else None
        if not scheme:
            stored[name] = decoded[name] = weight
            continue
        tensors, decoded[name] = scheme.quantize(weight.float())
        stored = {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()} | stored
    return stored, decoded


def quantize_transposed_banks(weights: Tensors, scheme: Scheme) -> Tensors:
    """The tensors to store for gpt-oss. Leaves in `weights` those that they stand for.

    Only `blocks` and their scales are turned round: the others are packed along the middle axis.
    """
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts = [scheme.quantize(expert.T.contiguous()) for expert in stored.pop(name)]
        weights[name] = torch.stack([decoded.T for _, decoded in experts])
        for suffix in experts[0][0]:
            bank = torch.stack([tensors[suffix] for tensors, _ in experts])
            transposed = "weight" in experts[0][0] and bank.dim() == 3
            stored[name if suffix == "weight" else f"{name}_{suffix}"] = (
                bank.mT if transposed else bank
            )
    return stored


def stack_experts(tensors: Tensors) -> Tensors:
    """Gives the experts' tensors a first axis, under MLX's names."""
    result = {}
    for name, tensor in tensors.items():
        if not name.startswith(BANK):
            result[name] = tensor
        elif match := re.fullmatch(re.escape(BANK) + r"0\.(.*)", name):
            members = [tensors[f"{BANK}{e}.{match[1]}"] for e in range(EXPERTS)]
            result[f"{LAYER}mlp.switch_mlp.{match[1]}"] = torch.stack(members)
    return result


def save(folder: Path, tensors: Tensors, config: dict, settings: dict | None = None) -> Path:
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": settings} if settings else {}))
    )
    return folder


def read_saved(folder: Path) -> tuple[Tensors, dict]:
    """A dense checkpoint's tensors, as F32, and its config."""
    tensors = {
        name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    return tensors, json.loads((folder / "config.json").read_text())


def assert_within_one_ulp(actual: np.ndarray, expected: torch.Tensor) -> None:
    """The unit is that of the type in which the producer gives its result."""
    exact = expected.double().numpy()
    ulp = 2.0 ** (np.frexp(exact)[1] - 1) * torch.finfo(expected.dtype).eps
    assert actual.shape == exact.shape
    assert np.abs(exact).max() > 0
    assert np.max(np.abs(actual - exact) / np.where(exact == 0, 1e-45, ulp)) <= 1


def load_by_role(checkpoint: Path) -> dict[str, list[dict]]:
    parts = iter(loading.decode(checkpoint))
    return {role: [next(parts) for _ in modules] for role, modules in ROLES.items()}


def assert_role(loaded: dict[str, list[dict]], decoded: Tensors, role: str) -> None:
    for part, modules in zip(loaded[role], ROLES[role], strict=True):
        assert_within_one_ulp(
            part["weights"], torch.stack([decoded[f"{name}.weight"] for name in modules])
        )


def assert_loads_as(checkpoint: Path, decoded: Tensors) -> None:
    loaded = load_by_role(checkpoint)
    for role in ROLES:
        assert_role(loaded, decoded, role)
