"""Quantizers' settings: those that change what tensors mean, and those about activations.

The settings are those that AutoGPTQ 0.7.1, GPTQModel 6.0.3 and 7.7.0, AutoRound 0.16.1 and Quark
0.13 write, and each way of storing zeros is the one that the producer's own reader undoes.
"""

import pytest

from tests.model import loading, sample
from tests.model.sample import BANK, CONFIG
from tests.model.schemes import FLOAT8, SCHEMES, gptq, gptqmodel, renamed


def auto_round(packing: str) -> dict:
    return {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}


PRODUCERS = {
    "autogptq_4": gptq(4, 64, "wrapped"),
    "autogptq_8": gptq(8, 64, "wrapped"),
    "gptqmodel_2": gptq(2, 64, "by word", **gptqmodel("7.7.0")),
    "gptqmodel_8": gptq(8, 64, "by word", meta={"quantizer": "gptqmodel:0.9.1"}),
    "gptqmodel_3": gptq(3, 64, "wrapped", **gptqmodel("6.1.0-dev")),
    "gptqmodel_3_older": gptq(3, 64, "by word", **gptqmodel("6.0.3")),
    "gptqmodel_3_older_symmetric": gptq(3, 64, "by word", sym=True, **gptqmodel("4.2.5")),
    "auto_round_as_gptq": gptq(4, 64, "unwrapped", provider="auto-round"),
    "auto_round": gptq(2, 64, "plain", **auto_round("auto_round")),
    "auto_round_gptqmodel": gptq(4, 64, "plain", **auto_round("auto_round:gptqmodel")),
    "auto_round_gptq": gptq(4, 64, "unwrapped", **auto_round("auto_round:auto_gptq")),
    "auto_round_awq": renamed(SCHEMES["awq"], auto_round("auto_round:auto_awq")),
    "auto_round_nvfp4": renamed(
        SCHEMES["compressed_nvfp4"],
        auto_round("auto_round:llm_compressor") | {"data_type": "nv_fp"},
    ),
    "quark_nvfp4": renamed(
        SCHEMES["modelopt_nvfp4"], {"quant_method": "quark"}, input_scale="input_scale_2"
    ),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_producer(tmp_path, name):
    scheme = PRODUCERS[name]
    stored, decoded = sample.quantize_all(sample.random_weights(), lambda _: scheme)
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, scheme.settings), decoded)


@pytest.mark.parametrize(
    ("key", "producer"), [("dynamic", {}), ("extra_config", auto_round("auto_round:auto_gptq"))]
)
def test_modules_have_settings_of_their_own(tmp_path, key, producer):
    usual = gptq(4, 128, sym=True, **producer)
    own = {"k_proj": gptq(8, 32, sym=True), "down_proj": gptq(2, 64, sym=True), "o_proj": None}
    overrides = {
        f".*{name}": {"bits": scheme.settings["bits"], "group_size": scheme.settings["group_size"]}
        for name, scheme in own.items()
        if scheme
    }
    stored, decoded = sample.quantize_all(
        sample.random_weights(), lambda module: own.get(module.rpartition(".")[2], usual)
    )
    settings = usual.settings | {key: overrides}
    sample.assert_loads_as(sample.save(tmp_path, stored, CONFIG, settings), decoded)


def quark(inputs: dict | None = None, **weight) -> dict:
    scheme = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"} | weight}
    scheme["input_tensors"] = inputs and {"dtype": "fp8_e4m3"} | inputs
    return {"quant_method": "quark", "global_quant_config": scheme}


def nested(depth: int) -> list:
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("scheme", "change", "cause"),
    [
        ("gptq_4", {"rotation": "hadamard"}, "rotation hadamard"),
        ("gptq_4", {"adapter": {"name": "lora", "rank": 64}}, "adapter"),
        ("gptq_4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq_4", {"dynamic": nested(40)}, "nested more than 16 deep"),
        ("gptq_4", auto_round("auto_round:other"), "packing_format auto_round:other"),
        ("gptq_4", auto_round("auto") | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("gptq_4", auto_round("auto") | {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ("awq", {"checkpoint_format": "gemv_fast"}, "checkpoint_format gemv_fast"),
        ("fp8_block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics inverse"),
        ("compressed_mxfp4", auto_round("auto_round") | {"data_type": "mx_int"}, "mx_int"),
        (
            "compressed_mxfp4",
            auto_round("auto_round") | {"extra_config": {"up_proj": {"data_type": "mx_int"}}},
            "extra_config: up_proj: data_type mx_int",
        ),
        ("compressed_nvfp4", {"format": "nvfp4-e5m3-pack-quantized"}, "format nvfp4-e5m3"),
        ("quark_mxfp4", quark(dtype="fp4", scale_format="e5m3"), "scale_format e5m3"),
        ("quark_mxfp4", quark(dtype="uint4"), "dtype uint4"),
        ("modelopt_fp8_channel", quark(qscheme="per_channel", ch_axis=1), "ch_axis"),
        ("modelopt_nvfp4", {"quant_algo": "W4A16_AWQ"}, "quant_algo W4A16_AWQ"),
        ("mlx_4", {"mode": "other"}, "mode other"),
        (gptq(5, 64), {}, "bits is 5"),
    ],
)
def test_refused_by_name(tmp_path, scheme, change, cause):
    scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    stored, _ = sample.quantize_all(sample.random_weights(), lambda _: scheme)
    sample.save(tmp_path, stored, CONFIG, scheme.settings | change)
    loading.assert_refused(tmp_path, "config.json", cause)


def compressed(*schemes: tuple[dict, dict | None]) -> dict:
    groups = {
        f"group_{i}": {"weights": FLOAT8 | weights, "input_activations": inputs and FLOAT8 | inputs}
        for i, (weights, inputs) in enumerate(schemes)
    }
    return {"config_groups": groups}


CHANNEL, BLOCK = {"strategy": "channel"}, {"strategy": "block", "block_structure": [128, 128]}
BY_TOKEN = {"strategy": "token", "dynamic": True}
INT8 = BY_TOKEN | {"type": "int"}
BY_GROUP = {"strategy": "group", "group_size": 128, "dynamic": True}


@pytest.mark.parametrize(
    ("scheme", "change", "expected"),
    [
        ("fp8_tensor", {"activation_scheme": "static"}, "per token"),
        ("fp8_tensor", {"activation_scheme": "dynamic"}, "per token"),
        ("fp8_block", {"activation_scheme": "dynamic"}, "per group"),
        ("fp8_block_e5m2", {"activation_scheme": "dynamic"}, "unquantized"),  # by 64
        ("modelopt_fp8_tensor", {}, "per token"),
        ("modelopt_fp8_channel", {}, "per token"),
        ("modelopt_fp8_block", {}, "unquantized"),
        ("modelopt_nvfp4", {}, "unquantized"),
        ("compressed_fp8_channel", {}, "unquantized"),
        ("compressed_fp8_channel", compressed((CHANNEL, {"strategy": "tensor"})), "per token"),
        ("compressed_fp8_channel", compressed((CHANNEL, BY_TOKEN), (BLOCK, BY_GROUP)), "per token"),
        ("compressed_fp8_block", compressed((CHANNEL, BY_TOKEN), (BLOCK, BY_GROUP)), "per group"),
        ("compressed_fp8_channel", compressed((CHANNEL, BY_TOKEN), (CHANNEL, None)), "unquantized"),
        (
            "compressed_fp8_channel",
            compressed((CHANNEL, INT8)),
            "unquantized",
        ),
        ("fp8_tensor", quark({"qscheme": "per_tensor"}), "per token"),
        (
            "modelopt_fp8_channel",
            quark({"qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True}),
            "per token",
        ),
        ("quark_mxfp4", quark({"qscheme": "per_tensor"}, dtype="fp4"), "unquantized"),
    ],
)
def test_declared_activations(tmp_path, scheme, change, expected):
    """Only the experts and the head are quantized, and a head's inputs never are."""
    stored, _ = sample.quantize_all(
        sample.random_weights(),
        lambda module: module.startswith((BANK, "lm_head")) and SCHEMES[scheme],
    )
    sample.save(tmp_path, stored, CONFIG, SCHEMES[scheme].settings | change)
    for role, parts in sample.load_by_role(tmp_path).items():
        wanted = expected if role == "experts" else "unquantized"
        assert {part["activations"] for part in parts} == {wanted}
