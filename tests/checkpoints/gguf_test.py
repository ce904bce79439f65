"""GGUF keys mean what they do in llama.cpp (src/llama-vocab.cpp and common/chat.cpp there)."""

import shutil
import zlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, GGUFWriter, RopeScalingType
from safetensors.torch import load_file

from tests.checkpoints.folders import (
    assert_scores,
    edit_json,
    encode,
    read_json,
    saved_model,
    score,
    sheaf,
)
from tests.hub.mock_hub import REPO, MockHub
from tests.model import to_gguf
from tests.oracle.families import MINISTRAL3

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
TOKENS = ["<unk>", "<s>", "</s>", "<|im_end|>", "<|user|>", "▁a", "▁", "a", "b"]
BOS, IM_END, USER, SPACED_A, SPACE, A, B = 1, 3, 4, 5, 6, 7, 8
SENTENCEPIECE = {
    "tokenizer_model": "llama",
    "token_list": TOKENS,
    "token_types": [UNKNOWN, CONTROL, CONTROL, NORMAL, USER_DEFINED, *[NORMAL] * 4],
    "token_scores": [0.0] * len(TOKENS),
}
GEMMA = SENTENCEPIECE | {"tokenizer_model": "gemma4", "token_merges": ["▁ a"], "bos_token_id": BOS}


def write(folder, keys, case="llama_f16", **options):
    source = saved_model(case)
    weights = {name: t.float() for name, t in load_file(source / "model.safetensors").items()}
    config = read_json(source / "config.json")
    path = folder / "m.gguf"
    return to_gguf.convert(path, weights, config, lambda _: Type.F32, extra=keys, **options)


@pytest.fixture(autouse=True)
def raw_keys(monkeypatch):
    """Lets `write` take keys that the package has no call for, and a tensor of any type."""

    def add_raw(writer, keys):
        for key, value in keys.items():
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, GGUFValueType.get_type(value))

    def add_odd_tensor(writer, kind):
        writer.add_tensor("odd", np.zeros((1, 66), np.uint8), raw_dtype=kind)

    for call in (add_raw, add_odd_tensor):
        monkeypatch.setattr(GGUFWriter, call.__name__, call, raising=False)


@pytest.mark.parametrize(
    ("keys", "text", "ids"),
    [
        (SENTENCEPIECE, "a a", [BOS, SPACED_A, SPACED_A]),
        (SENTENCEPIECE, " a a", [BOS, SPACE, SPACED_A, SPACED_A]),
        (SENTENCEPIECE, "a<|im_end|>a", [BOS, SPACED_A, IM_END, SPACED_A]),
        (SENTENCEPIECE, "<|user|> a", [BOS, USER, SPACE, SPACED_A]),
        (SENTENCEPIECE | {"name": "Phi-3 mini"}, "<|user|> a", [BOS, USER, SPACED_A]),
        (SENTENCEPIECE | {"add_space_prefix": False, "add_bos_token": False}, "a", [A]),
        (GEMMA | {"add_bos_token": False}, "a a", [BOS, A, SPACED_A]),
        (GEMMA | {"add_space_prefix": True}, "a", [BOS, A]),
        (
            GEMMA | {"raw": {"tokenizer.ggml.metaspace.prepend_scheme": "first"}},
            "a",
            [BOS, SPACED_A],
        ),
    ],
)
def test_ids(tmp_path, keys, text, ids):
    assert encode(write(tmp_path, keys), [text])["texts"] == [ids]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_chat_starts_with_one_bos(tmp_path, start):
    file = write(tmp_path, GEMMA | {"chat_template": start + "{{ messages[0].content }}"})
    chat = {"messages": [{"role": "user", "content": "b"}], "tools": []}
    assert encode(file, chats=[chat])["chats"] == [[BOS, B]]


@pytest.mark.parametrize(
    ("keys", "checksum"),
    [
        (SENTENCEPIECE, 2385735970),
        (GEMMA | {"add_bos_token": False}, 437422744),
        (GEMMA | {"tokenizer_model": "gpt2", "tokenizer_pre": "qwen2"}, 1191030838),
        (GEMMA | {"tokenizer_model": "gpt2", "tokenizer_pre": "tekken"}, 704577481),
    ],
)
def test_the_bytes_that_stored_sessions_name_never_change(tmp_path, keys, checksum):
    """The CRC-32 of the tokenizer.json that the first release made from these keys."""
    assert zlib.crc32(encode(write(tmp_path, keys))["tokenizer.json"].encode()) == checksum


def generate(file, *options):
    return sheaf("generate", file, "--prompt-ids=1", "--max-tokens=40", "--seed=0", *options)


@pytest.mark.parametrize(
    ("text", "kind", "beside", "ends"),
    [
        ("<|im_end|>", NORMAL, "x", True),
        ("<|end|>", CONTROL, "x", True),
        ("<|end|>", CONTROL, "<|call|>", False),
        ("<|file_sep|>", CONTROL, "x", True),
        ("</s>", NORMAL, "x", False),
    ],
)
def test_end_tokens_and_suppressed_tokens(tmp_path, text, kind, beside, ends):
    keys = {"token_list": [text, beside], "token_types": [kind, CONTROL]}
    found = generate(
        write(tmp_path, keys | {"raw": {"tokenizer.ggml.suppress_tokens": list(range(1, 512))}})
    )
    assert found["tokens"] == [0] * (1 if ends else 40)


def test_samplers_that_sheaf_lacks(tmp_path):
    assert "general.sampling.mirostat is not" in generate(write(tmp_path, {"sampling_mirostat": 2}))


def without(*keys):
    return {"raw": dict.fromkeys(keys)}


FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA3 = {"query_pre_attn_scalar": 32}
UNSCALED = MINISTRAL3["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0}
PATTERN = "gpt-oss.attention.sliding_window_pattern"


# Keys, and the config that means the same (src/llama-model.cpp and src/models/ in llama.cpp).
@pytest.mark.parametrize(
    ("case", "keys", "config"),
    [
        ("mixtral", without("llama.rope.freq_base"), {"rope_parameters": {"rope_theta": 1e4}}),
        ("mixtral", {"raw": {"llama.rope.scaling.type": "linear"}}, {}),
        ("granite_moe", without("granitemoe.attention.scale"), {"attention_multiplier": 0.25}),
        (
            "gemma4_dense",
            without("gemma4.final_logit_softcapping"),
            {"final_logit_softcapping": 30.0},
        ),
        ("gemma4_dense", {"final_logit_softcapping": 0.0}, {"final_logit_softcapping": None}),
        ("glm4_moe", {"expert_weights_scale": 0.0}, {"routed_scaling_factor": 1.0}),
        ("glm4_moe", without("glm4moe.expert_weights_norm"), {"norm_topk_prob": False}),
        ("glm4_moe_air", without("glm4moe.expert_gating_func"), {}),
        ("granite", {}, {}),
        ("ministral3", {}, {}),
        ("ministral3", {"rope_scaling_yarn_log_mul": 1.0}, {"rope_parameters": UNSCALED}),
        ("gemma3_text", {"sliding_window_pattern": 3}, GEMMA3),
        ("gemma3_text", {}, GEMMA3 | {"layer_types": [SLIDING] * 3}),
        ("gemma3_text", {"sliding_window": 0}, GEMMA3 | {"layer_types": [FULL] * 3}),
        ("gpt_oss", {"raw": {PATTERN: 1}}, {"layer_types": [FULL, FULL]}),
        ("gpt_oss", {"raw": {PATTERN: [False, True]}}, {"layer_types": [FULL, SLIDING]}),
    ],
)
def test_defaults_and_patterns(tmp_path, case, keys, config):
    folder = shutil.copytree(saved_model(case), tmp_path / "folder")
    edit_json(folder / "config.json", **config)
    assert_scores(score(write(tmp_path, keys, case)), folder)


@pytest.mark.parametrize(
    ("case", "key", "words"),
    [
        ("llama_f16", "prism.hadamard.version", "prism.hadamard"),
        ("qwen3_moe", "qwen3moe.expert_group_count", "expert_group_count"),
        ("granite", "granite.rope.scaling.finetuned", "rope.scaling.finetuned"),
        ("gemma4_dense", "gemma4.rope.dimension_count_swa", "partial_rotary_factor"),
    ],
)
def test_keys_that_sheaf_lacks(tmp_path, case, key, words):
    assert words in score(write(tmp_path, {"raw": {key: False if "finetuned" in key else 2}}, case))


@pytest.mark.parametrize(
    ("case", "keys", "words"),
    [
        ("minimax_m2", {"minimax-m2.expert_gating_func": 1}, "expert_gating_func"),
        ("llama_f16", {"general.architecture": "glm5-next"}, "GLM-5.3-Flash needs"),
        ("llama_f16", {"general.architecture": "deepseek41"}, "DeepSeek V4 needs"),
    ],
)
def test_designs_that_sheaf_lacks(tmp_path, case, keys, words):
    assert words in score(write(tmp_path, {"raw": keys}, case))


@pytest.fixture
def hub():
    server = MockHub()
    yield server
    server.close()


def fetch(hub, folder):
    hub.publish({file.name: file.read_bytes() for file in folder.glob("*.gguf")})
    variables = {"HF_HOME": str(folder / "home"), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    return sheaf("generate", REPO, "--prompt-ids=1", "--max-tokens=1", **variables)


LONG_HEADER = {"description": "x" * 1_500_000}


@pytest.mark.parametrize("case", ["llama_f16", "gemma4_moe", "gpt_oss"])
def test_a_supported_header_lets_the_download_go_on(tmp_path, hub, case):
    write(tmp_path, LONG_HEADER | GEMMA, case)
    assert len(fetch(hub, tmp_path)["tokens"]) == 1
    assert hub.ranges(".gguf")[-1] is None
    assert not list(tmp_path.rglob("headers.*"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"odd_tensor": Type.IQ2_XXS}, "tensor odd: type IQ2_XXS is not supported"),
        (GEMMA | {"tokenizer_model": "gpt2", "tokenizer_pre": "falcon"}, '"falcon" is not supp'),
        ({"rope_scaling_type": RopeScalingType.LONGROPE}, "longrope"),
    ],
    ids=["type", "tokenizer", "model"],
)
@pytest.mark.parametrize("split", [0, 40])
def test_an_unsupported_header_saves_the_download(tmp_path, hub, keys, words, split):
    write(tmp_path, LONG_HEADER | keys, "gemma4_moe", split_max_tensors=split)
    message = fetch(hub, tmp_path)
    assert words in message and f"{REPO}: m" in message
    assert None not in hub.ranges(".gguf") and not list(tmp_path.glob("home/**/*.gguf"))
