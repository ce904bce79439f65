"""Tiny random checkpoints of each family, built and saved by transformers itself."""

import copy
import re
from pathlib import Path

import torch
import transformers

from tests.oracle.reference import Tensors, auto_model
from tools.synthetic.gemma4 import TINY

SIZES = {
    "vocab_size": TINY.vocab_size,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
WINDOW = {"sliding_window": 48}
LATE_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MULTIPLIERS = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA3 = (
    SIZES
    | WINDOW
    | {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 200,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
)
GROWTH = {"original_max_position_embeddings": 32, "factor": 16.0, "llama_4_scaling_beta": 0.2}
MINISTRAL3 = SIZES | {"head_dim": 32, "rope_parameters": YARN | GROWTH}
HYBRID = SIZES | {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
HYBRID_MOE = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
GLM = SIZES | {
    "head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "attention_bias": True,
}
FULL_GLM = GLM | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True}
EIGHT_HEADS = {"num_attention_heads": 8, "head_dim": 32}  # Each of eight ranks gets one.
HALF_ROPE = {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}
NEMOTRON = {key: value for key, value in SIZES.items() if key != "num_hidden_layers"} | {
    "head_dim": 32,
    "mamba_num_heads": 6,
    "n_groups": 2,
    "time_step_min": 1e-12,  # This release of transformers clamps at it, unlike the model's code.
}
NEMOTRON_MOE = NEMOTRON | {
    "hybrid_override_pattern": "ME*EM",
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
LATENT = SIZES | {
    "num_attention_heads": 10,  # Neither three ranks nor eight divide them.
    "num_key_value_heads": 10,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
KIMI = DEEPSEEK | {"n_group": 1, "topk_group": 1, "v_head_dim": 48, "qk_nope_head_dim": 24}
KIMI_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
# With few heads, the scores of many tokens would tie at 0.
INDEXER = {"index_topk": 40, "index_n_heads": 16, "index_head_dim": 32}
GLM5 = LATENT | INDEXER | {"first_k_dense_replace": 1}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def gemma4_text(**changes: object) -> dict:
    config = TINY.text_config() | changes
    del config["model_type"]
    return config


# Each case's model type, stored float type and config.
FAMILIES = {
    "gemma4_moe": ("gemma4", torch.bfloat16, {"text_config": gemma4_text()}),
    "gemma4_dense": (
        "gemma4_text",
        torch.bfloat16,
        gemma4_text(enable_moe_block=False, attention_k_eq_v=False),
    ),
    "gemma4_shared": (
        "gemma4_text",
        torch.bfloat16,
        gemma4_text(
            enable_moe_block=False,
            attention_k_eq_v=False,
            num_hidden_layers=6,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=64,
            vocab_size_per_layer_input=TINY.vocab_size,
        ),
    ),
    "nemotron_h": (
        "nemotron_h",
        torch.bfloat16,
        NEMOTRON | {"hybrid_override_pattern": "M-M*-", "mamba_head_dim": 80},
    ),
    "nemotron_h_moe": ("nemotron_h", torch.bfloat16, NEMOTRON_MOE),
    "nemotron_h_latent": ("nemotron_h", torch.bfloat16, NEMOTRON_MOE | {"moe_latent_size": 32}),
    "gemma4_unified": (
        "gemma4_unified",
        torch.bfloat16,
        {"text_config": gemma4_text(enable_moe_block=False)},
    ),
    "llama_f16": ("llama", torch.float16, SIZES | {"rope_parameters": LLAMA3, "head_dim": 32}),
    "llama_f32": (
        "llama",
        torch.float32,
        SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", torch.bfloat16, SIZES | WINDOW),
    "mixtral": ("mixtral", torch.bfloat16, SIZES | EXPERTS),
    "qwen2": ("qwen2", torch.bfloat16, SIZES | LATE_WINDOW),
    "qwen3": ("qwen3", torch.bfloat16, SIZES | {"head_dim": 64, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", torch.bfloat16, SIZES | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_mixed": (
        "qwen3_moe",
        torch.bfloat16,
        SIZES | QWEN_EXPERTS | {"mlp_only_layers": [0]},
    ),
    "qwen3_next": (
        "qwen3_next",
        torch.bfloat16,
        HYBRID_MOE | {"mlp_only_layers": [2], "norm_topk_prob": False},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        torch.bfloat16,
        HYBRID | {"rope_parameters": YARN, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        torch.bfloat16,
        {"text_config": HYBRID_MOE, "vision_config": QWEN_TOWER},
    ),
    "glm4_moe": (
        "glm4_moe",
        torch.bfloat16,
        FULL_GLM | EIGHT_HEADS,
    ),
    "glm4_moe_air": (
        "glm4_moe",
        torch.bfloat16,
        GLM | {"first_k_dense_replace": 0, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "minimax_m2": (
        "minimax_m2",
        torch.bfloat16,
        SIZES | EXPERTS | EIGHT_HEADS | {"intermediate_size": 64, "rope_parameters": HALF_ROPE},
    ),
    "deepseek_v3": ("deepseek_v3", torch.bfloat16, DEEPSEEK),
    "deepseek_v3_plain_queries": (
        "deepseek_v3",
        torch.float16,
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "deepseek_v32": ("deepseek_v32", torch.bfloat16, DEEPSEEK | INDEXER),
    "kimi_k25": (
        "kimi_k25",
        torch.bfloat16,
        {"text_config": KIMI, "vision_config": KIMI_TOWER, "tie_word_embeddings": False},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", torch.bfloat16, LATENT),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        torch.bfloat16,
        GLM5 | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    ),
    "granite_moe": ("granitemoe", torch.bfloat16, SIZES | EXPERTS | MULTIPLIERS),
    "granite": ("granite", torch.bfloat16, SIZES | MULTIPLIERS),
    "gemma3_text": ("gemma3_text", torch.bfloat16, GEMMA3 | {"final_logit_softcapping": 20.0}),
    "gemma3": ("gemma3", torch.bfloat16, {"text_config": GEMMA3, "vision_config": TOWER}),
    "ministral3": ("ministral3", torch.bfloat16, MINISTRAL3),
    "mistral3": (
        "mistral3",
        torch.bfloat16,
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": TOWER},
    ),
    # With equal widths, the shapes don't tell whether the experts' matrices are transposed.
    "gpt_oss": (
        "gpt_oss",
        torch.bfloat16,
        SIZES
        | EXPERTS
        | WINDOW
        | {"intermediate_size": 96, "rope_parameters": YARN | {"truncate": False}},
    ),
}


def randomize(name: str, weight: torch.Tensor) -> None:
    """Makes each weight large enough, and unlike 1 enough, to move the result."""
    if name.endswith("model.norm.weight"):
        weight.normal_(0, 3)
    elif name.endswith("e_score_correction_bias"):  # Larger ones would decide the routing alone.
        weight.normal_(0, 0.1)
    elif name.endswith(("bias", "sinks")):
        weight.normal_(0, 0.5)
    elif name.endswith(("q_norm.weight", "k_norm.weight")):
        weight.uniform_(0.3, 0.8)
    elif name.endswith("A_log"):  # Some heads forget at once, and some keep all of a test's text.
        weight.uniform_(-6, 2)
    elif name.endswith("router.scale"):
        weight.uniform_(10, 20)
    elif weight.dim() == 1:
        weight.uniform_(0.5, 1.5)
    else:
        weight.normal_(0, weight.shape[-1] ** -0.5)


def make_mtp(weights: Tensors, text: dict) -> Tensors:
    """Qwen's MTP layer, as a copy of the model's last layer of full attention."""
    layers = (re.match(r".*layers\.\d+\.(?=self_attn)", name) for name in weights)
    at, hidden = max(found[0] for found in layers if found), text["hidden_size"]
    mtp = {k.replace(at, "mtp.layers.0."): v.clone() for k, v in weights.items() if at in k}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    mtp |= {f"mtp.{name}.weight": torch.zeros(hidden) for name in norms}
    return mtp | {"mtp.fc.weight": torch.eye(hidden, 2 * hidden)}


def write_family(folder: Path, case: str, **changes: object) -> Path:
    model_type, dtype, settings = FAMILIES[case]
    # A config writes its defaults into the dicts that it is given, which cases share.
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    model = auto_model(config).from_config(config, dtype=dtype)
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        randomize(name, weight)
    model.save_pretrained(folder)
    return folder
