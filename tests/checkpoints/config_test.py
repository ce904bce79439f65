"""Configs that transformers has saved, changed as fine-tunes and older versions change them, give
its log-probabilities or a refusal that names the key. SHEAF_FUZZ_ROUNDS makes the search longer."""

import os
import random
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.folders import (
    ABSENT,
    assert_scores,
    edit_json,
    read_json,
    saved_model,
    score,
    sheaf,
)
from tests.oracle.families import FAMILIES, HYBRID

CASES = [case for case, (_, _, settings) in FAMILIES.items() if "text_config" not in settings]
ROUNDS = int(os.environ.get("SHEAF_FUZZ_ROUNDS", 2 * len(CASES)))
ORIGINAL = "original_max_position_embeddings"
SCALINGS = [
    {"type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"type": "yarn", "factor": 4.0, ORIGINAL: 32},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8, "mscale": 0.7, "mscale_all_dim": 1.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {},
    None,
]
# Each is tried on every family, whether or not that reads it.
VALUES = {
    "hidden_act": ["gelu_pytorch_tanh", "gelu_new", "swish", "gelu", "relu"],
    "hidden_activation": ["silu", "gelu"],
    "rms_norm_eps": [0.01],
    "sliding_window": [None, 16, 4096],
    "use_sliding_window": [False, True],
    "max_window_layers": [0, 2],
    "max_position_embeddings": [256],
    ORIGINAL: [24],
    "rope_theta": [500, 1e6],
    "partial_rotary_factor": [1.0, 0.5],
    "num_experts_per_tok": [1, 2],
    "norm_topk_prob": [False, True],
    "routed_scaling_factor": [1.5],
    "tie_word_embeddings": [True],
    "attn_logit_softcapping": [1.0],
    "final_logit_softcapping": [None, 3.0],
    "attention_multiplier": [0.1],
    "logits_scaling": [2],
    "pretraining_tp": [2],
    "attention_dropout": [0.5],
    "torch_dtype": ["float16"],
    "is_causal": [True, False],
}
# What Sheaf may refuse, by the key that it must then name.
MAY_BE_REFUSED = {
    "hidden_act": ["gelu", "relu"],
    "hidden_activation": ["gelu"],
    "partial_rotary_factor": [0.5],
    "is_causal": [False],
    "attn_logit_softcapping": [1.0],
}
OPTIONAL = [
    *("rms_norm_eps", "hidden_act", "hidden_activation", "max_position_embeddings", "layer_types"),
    *("rope_parameters", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("attention_bias", "mlp_bias", "norm_topk_prob", "num_experts_per_tok", "swiglu_limit"),
    *("attention_multiplier", "residual_multiplier", "final_logit_softcapping"),
]


def set_a_key(config, rng):
    key = rng.choice(list(VALUES))
    return {key: rng.choice(VALUES[key])}


def leave_to_defaults(config, rng):
    return dict.fromkeys(rng.sample(OPTIONAL, 4), ABSENT)


def write_rope_as_version_4(config, rng):
    rope = dict(config.get("rope_parameters", {}))
    if "rope_theta" not in rope:
        return {}
    theta = rope.pop("rope_theta")
    scaling = rng.choice([rope, *SCALINGS])
    return {"rope_parameters": ABSENT, "rope_theta": theta, "rope_scaling": scaling}


def add_scaling(config, rng):
    """As model cards advise for long contexts, whichever version saved the file."""
    return {} if "gemma" in config["model_type"] else {"rope_scaling": rng.choice(SCALINGS)}


def list_layer_types(config, rng):
    kinds = ["full_attention", "sliding_attention"]
    layers = config.get("num_hidden_layers")
    return {"layer_types": rng.choices(kinds, k=layers)} if layers else {}


CHANGES = [set_a_key] * 4 + [leave_to_defaults, write_rope_as_version_4] * 2
CHANGES += [add_scaling, list_layer_types]


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_changes(tmp_path, seed):
    rng = random.Random(seed)
    folder = shutil.copytree(saved_model(CASES[seed % len(CASES)]), tmp_path / "model")
    path = folder / "config.json"
    for change in rng.sample(CHANGES, 3):
        changes = change(read_json(path), rng)
        print(CASES[seed % len(CASES)], changes)
        edit_json(path, **changes)
    config, found = read_json(path), score(folder)
    if isinstance(found, str):
        causes = [key for key, values in MAY_BE_REFUSED.items() if config.get(key) in values]
        if config.get("rope_scaling") and "rope_parameters" in config:
            causes.append("rope_scaling")
        if "num_experts_per_tok" not in config:  # The default is more than the kept groups hold.
            causes.append("topk_group")
        # transformers makes up the weights of a layer whose type has changed.
        if "linear_num_key_heads" in config and config.get("layer_types") != HYBRID["layer_types"]:
            assert "is missing" in found or "config.json: " in found
            return
        # It also drops stored biases that the config no longer has.
        if "_proj.bias: " in found and not config.get("attention_bias"):
            return
        if any(f"config.json: {key} " in found for key in causes):
            return
    try:
        assert_scores(found, folder)
    except AssertionError:
        if not transformers_fails(folder):
            raise
    except Exception:
        assert transformers_fails(folder)


def transformers_fails(folder):
    """Some changes make a config that means nothing, such as sliding layers with no window."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model(**model.dummy_inputs)
    except Exception:
        return True
    return False


@pytest.mark.parametrize(
    "keys",
    [
        {"is_causal": False},
        {"rope_scaling": SCALINGS[2]},
        {"per_layer_config": {"1": {"skip": ["mlp"]}}},
        {"transformers_weights": "other.safetensors"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_refusals_name_the_key(tmp_path, keys):
    folder = shutil.copytree(saved_model("qwen3"), tmp_path / "model")
    edit_json(folder / "config.json", **keys)
    assert f"config.json: {next(iter(keys))} " in score(folder)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("qwen3", {"rope_scaling": {}}),
        ("qwen3", {ORIGINAL: 24}),
        ("ministral3", {ORIGINAL: 24}),
        ("mixtral", {"sliding_window": 16, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_which_of_two_keys_wins(tmp_path, case, keys):
    folder = shutil.copytree(saved_model(case), tmp_path / "model")
    edit_json(folder / "config.json", **keys)
    assert_scores(score(folder), folder)


@pytest.mark.parametrize(("part", "bias"), [("k", -170), ("v", 500), ("q", 170), ("k", 20)])
def test_fp8_keys_are_refused_under_a_bias_that_drowns_them(tmp_path, part, bias):
    folder = shutil.copytree(saved_model("qwen2"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.1.self_attn.{part}_proj.bias"][-1] = bias
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").rename(folder / "model.safetensors")
    assert "logprobs" in score(folder)
    found = sheaf("score", folder, "--prompt-ids", "2,3,4", "--kv", "fp8")
    if part == "q" or bias == 20:
        assert "logprobs" in found
    else:
        assert f"--kv fp8 is too coarse for this model: layer 1 adds a bias of {bias}" in found


@pytest.mark.parametrize(
    "keys",
    [{"n_group": 3}, {"n_group": 8}, {"topk_group": 1}, {"scoring_func": "softmax"}],
    ids=str,
)
def test_routing_that_cannot_be(tmp_path, keys):
    folder = shutil.copytree(saved_model("glm4_moe"), tmp_path / "model")
    edit_json(folder / "config.json", **keys)
    assert f"config.json: {next(iter(keys))} " in score(folder)


def test_an_adapter_is_refused_alone_and_beside_a_model(tmp_path):
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA")
    assert "holds a PEFT adapter" in score(tmp_path)
    shutil.copytree(saved_model("llama_f32"), tmp_path, dirs_exist_ok=True)
    assert "holds a PEFT adapter" in score(tmp_path)
