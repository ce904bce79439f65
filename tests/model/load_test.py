"""Checkpoints load as people keep them, and a damaged or unsupported one says what is wrong."""

import json
import os
import shutil
import struct

import pytest

from tests.model.loading import assert_refused, describe, edit_json
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import TINY

INDEX = "model.safetensors.index.json"
NORM = "model.language_model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_checkpoint(folder, TINY)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my [best] model*")


def shard_of(folder, name=NORM):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][name]


def read_shard(path):
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[8:end]), bytearray(content[end:])


def write_shard(path, header, data, padding=0):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def add_tensor(folder, name, content=b"\0\0\x80\x3f"):
    header, data = read_shard(shard_of(folder))
    header[name] = {"dtype": "F32", "shape": [1], "data_offsets": [len(data), len(data) + 4]}
    write_shard(shard_of(folder), header, data + content)


def edit_text_config(folder, changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", {"text_config": text | changes})


def assert_same_weights(folder, original):
    describe(folder, folder.parent / "ours")
    describe(original, folder.parent / "theirs")
    assert (folder.parent / "ours").read_bytes() == (folder.parent / "theirs").read_bytes()


def test_symbolic_links_and_odd_paths(original, tmp_path):
    links = tmp_path / "snap shot [1]"
    links.mkdir()
    for file in original.iterdir():
        (links / file.name).symlink_to(file)
    assert describe(links) == describe(original)


def test_unaligned_data(folder, original):
    for shard in folder.glob("*.safetensors"):
        write_shard(shard, *read_shard(shard), padding=3)
    assert_same_weights(folder, original)


def test_json_as_editors_and_python_save_it(folder, original):
    edit_json(folder / "config.json", {"limit": [0.0, float("inf"), float("nan")], "huge": 10**30})
    for file in folder.glob("*.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n"
        )
    assert_same_weights(folder, original)


def test_vision_towers_and_stray_copies_are_left_alone(folder, original):
    add_tensor(folder, "model.vision_tower.encoder.weight")
    add_tensor(folder, "model.embed_vision.projection.weight")
    (folder / "consolidated.safetensors").write_bytes(b"another copy")
    assert_same_weights(folder, original)


def test_mlx_needs_no_true_index(folder, original):
    edit_json(folder / "config.json", {"quantization": {"bits": 4, "group_size": 64}})
    edit_json(folder / INDEX, {"weight_map": {NORM: "model-00001-of-00009.safetensors"}})
    assert_same_weights(folder, original)


def test_fingerprint_covers_weights_config_and_tokenizer(folder, original):
    seen = [describe(folder)["fingerprint"]]
    assert seen == [describe(original)["fingerprint"]]
    header, data = read_shard(shard_of(folder))
    write_shard(shard_of(folder), header, data)
    seen = [describe(folder)["fingerprint"]]
    data[header[NORM]["data_offsets"][0]] ^= 1
    write_shard(shard_of(folder), header, data)
    seen.append(describe(folder)["fingerprint"])
    edit_text_config(folder, {"rms_norm_eps": 1e-5})
    seen.append(describe(folder)["fingerprint"])
    for text in ("{}", "[]"):
        (folder / "tokenizer.json").write_text(text)
        seen.append(describe(folder)["fingerprint"])
    assert len(set(seen)) == 5


def test_usage_counts_the_chosen_experts(original):
    usage = {role: rest for role, *rest in describe(original)["usage"]}
    weights, rows = (
        3 * TINY.hidden_size * TINY.moe_intermediate_size,
        2 * TINY.moe_intermediate_size + TINY.hidden_size,
    )
    expert = TINY.num_hidden_layers * (weights // 2 + weights // 16 + 4 * rows)
    assert usage["experts"] == ["NVFP4", expert * TINY.num_experts, expert * TINY.top_k_experts]
    assert usage["embedding and head"] == ["dense", *[2 * TINY.vocab_size * TINY.hidden_size] * 2]


@pytest.mark.parametrize(
    ("keys", "temperature", "top_k", "end_tokens"),
    [
        (
            {"do_sample": True, "temperature": 0.5, "top_k": 7, "eos_token_id": [3, 4]},
            0.5,
            7,
            [3, 4],
        ),
        ({"do_sample": False, "temperature": 0.5, "eos_token_id": 9}, 0, 0, [9]),
        ({"top_k": None, "eos_token_id": None}, 1, 0, [5]),
        (None, 1, 0, [5]),
    ],
)
def test_generation_config(folder, keys, temperature, top_k, end_tokens):
    edit_json(folder / "config.json", {"eos_token_id": 5})
    (folder / "generation_config.json").unlink()
    if keys:
        (folder / "generation_config.json").write_text(json.dumps(keys))
    found = describe(folder)
    assert (found["sampling"]["temperature"], found["sampling"]["top_k"]) == (temperature, top_k)
    assert found["end_tokens"] == end_tokens


@pytest.mark.parametrize(
    "keys", [{"temperature": -1}, {"top_p": "high"}, {"eos_token_id": ["</s>"]}]
)
def test_bad_generation_config(folder, keys):
    edit_json(folder / "generation_config.json", keys)
    assert_refused(folder, "generation_config.json", *keys)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model_type", "mamba", "is mamba; the supported ones are deepseek_v3"),
        ("model_type", "deepseek_v4", "DeepSeek V4 needs"),
        ("model_type", "kimi_linear", "Kimi Linear and K3 need"),
        ("model_type", "glm5_next_text", "GLM-5.3-Flash needs"),
        ("hidden_size", None, "is missing"),
        ("hidden_size", "96", 'not "96"'),
        ("vocab_size", 2**40, "from 1 to"),
        ("vocab_size", 10**30, "from 1 to"),
        ("num_hidden_layers", 10**9, "from 1 to"),
        ("num_experts", -1, "from 1 to"),
        ("top_k_experts", 9, "from 1 to 8"),
        ("num_key_value_heads", 3, "does not divide"),
        ("head_dim", 33, "even"),
        ("rms_norm_eps", float("nan"), "positive number"),
        ("layer_types", ["full_attention"], "each of the 3 layers"),
        ("layer_types", ["linear_attention"] * 3, "linear_attention"),
        ("hidden_activation", "relu", "relu"),
        ("num_kv_shared_layers", 1, "no earlier one of its kind"),
        ("use_bidirectional_attention", "all", "causal"),
        ("rope_parameters", {"full_attention": {"rope_theta": 1e4}}, "each kind of layer"),
    ],
)
def test_bad_key(folder, key, value, cause):
    edit_text_config(folder, {key: value})
    assert_refused(folder, "config.json", key, cause)


def test_unknown_rope(folder):
    edit_text_config(folder, {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}})
    assert_refused(folder, "config.json", "rope_type is longrope")


def test_the_whole_model_says_whether_its_head_is_tied(folder):
    edit_text_config(folder, {"tie_word_embeddings": False})
    describe(folder)
    edit_json(folder / "config.json", {"tie_word_embeddings": False})
    assert_refused(folder, "lm_head.weight is missing")


def test_layers_may_have_unlike_windows(folder):
    full = {"head_dim": 64, "num_key_value_heads": 1}
    edit_text_config(folder, {"per_layer_config": {"0": {"sliding_window": 7}, "2": full}})
    assert [layer["window"] for layer in describe(folder)["layers"]] == [7, 48, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"intermediate_size": 128},
            [".safetensors", "mlp.gate_proj.weight", "[160, 96]", "[128, 96]"],
        ),
        ({"num_experts": 9}, ["experts.8.gate_proj.weight is missing"]),
        ({"attention_bias": True}, ["q_proj.bias is missing"]),
        ({"enable_moe_block": False}, [".safetensors", "no use for it"]),
    ],
)
def test_config_that_disagrees_with_the_tensors(folder, changes, words):
    edit_text_config(folder, changes)
    assert_refused(folder, folder.name, *words)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"dtype": "F12"}, "unknown type F12"),
        ({"dtype": "I16"}, "type I16 is not supported"),
        ({"shape": [95]}, "takes 190 bytes"),
        ({"shape": [48, 2]}, "calls for [96]"),
        ({"shape": [2**40, 2**40]}, "absurd"),
        ({"shape": [-96]}, "shape is malformed"),
        ({"data_offsets": [2**62, 2**62 + 192]}, "truncated"),
    ],
)
def test_bad_entry(folder, entry, cause):
    header, data = read_shard(shard_of(folder))
    write_shard(shard_of(folder), header | {NORM: header[NORM] | entry}, data)
    assert_refused(folder, shard_of(folder).name, NORM, cause)


def test_overlapping_tensors(folder):
    header, data = read_shard(shard_of(folder))
    write_shard(shard_of(folder), header | {"twin": header[NORM]}, data)
    assert_refused(folder, shard_of(folder).name, "overlap")


def test_norm_that_is_not_finite(folder):
    header, data = read_shard(shard_of(folder))
    struct.pack_into("<H", data, header[NORM]["data_offsets"][0] + 6, 0x7F80)
    write_shard(shard_of(folder), header, data)
    assert_refused(folder, shard_of(folder).name, NORM, "value 3 is not finite")


def test_tensor_in_two_shards(folder):
    name = next(
        n
        for n in json.loads((folder / INDEX).read_text())["weight_map"]
        if shard_of(folder, n) != shard_of(folder)
    )
    add_tensor(folder, name)
    assert_refused(folder, name, shard_of(folder).name, shard_of(folder, name).name)


@pytest.mark.parametrize(
    ("kept", "words"), [(-1, ["tensor model.", "1 bytes"]), (100, ["header"]), (0, ["header"])]
)
def test_truncated_shard(folder, kept, words):
    shard = shard_of(folder)
    shard.write_bytes(shard.read_bytes()[:kept])
    assert_refused(folder, shard.name, "truncated", *words)


def test_git_lfs_pointer(folder):
    shard_of(folder).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    assert_refused(folder, shard_of(folder).name, "Git LFS pointer")


def test_missing_files(folder):
    shard = shard_of(folder)
    shard.unlink()
    assert_refused(folder, shard.name, "No such file")
    os.mkfifo(shard)
    assert_refused(folder, shard.name, "not a regular file")
    (folder / INDEX).unlink()
    assert_refused(folder, "neither model.safetensors nor its index")
    (folder / "config.json").unlink()
    assert_refused(folder, "no config.json")
    assert_refused(folder / "nowhere", "nowhere", "NOT_FOUND")


def test_malformed_config(folder):
    (folder / "config.json").write_text('{\n"a": 1,\n"b" 2\n}')
    assert_refused(folder, "config.json", "line 3")


@pytest.mark.parametrize("form", ["{path}", "../{name}", "./../{name}"])
def test_index_cannot_leave_its_folder(folder, form):
    outside = shutil.copy(shard_of(folder), folder.parent / "outside.safetensors")
    edit_json(folder / INDEX, {"weight_map": {NORM: form.format(path=outside, name=outside.name)}})
    assert_refused(folder, INDEX, NORM, "not a file inside the folder")
