"""GGUF models whose vision tower is in an mmproj file, against transformers on the same weights."""

import re
import shutil

import gguf
import pytest
import transformers
from gguf import GGMLQuantizationType as Type

from tests.e2e.harness import Server, refused, sheaf
from tests.model import sample, to_gguf
from tests.model.hybrid_test import as_stored, rearrange, ssm_keys
from tests.oracle import multimodal
from tests.parity.image_chats import two_images

# The names and layouts are those that llama.cpp's converter writes.
NAMES = {
    r"^model\.(vision_tower|vision_embedder|visual)\.": "v.",
    r"(encoder\.layers|blocks)\.": "blk.",
    r"model\.embed_vision\.embedding_projection": "mm.input_projection",
    r"patch_embedder\.input_proj|patch_dense|patch_embed\.proj": "patch_embd",
    r"patch_embedder\.position\w+|pos_embedding|pos_embed\.weight": "position_embd.weight",
    r"patch_ln": "patch_norm.",
    r"pos_norm": "patch_norm.3",
    r"input_layernorm|norm1": "ln1",
    r"pre_feedforward_layernorm|norm2": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"self_attn\.o_proj|attn\.proj": "attn_out",
    r"(self_)?attn\.(qkv|q|k|v)(_proj)?": r"attn_\2",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"v\.merger\.norm": "v.post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"\.linear\.": ".",
}
PROJECTORS = {"gemma4": "gemma4v", "gemma4_unified": "gemma4uv", "qwen3_5": "qwen3vl_merger"}


def by_channel(tensor):
    """Puts the last axis in the order channel, row, column."""
    return tensor.unflatten(-1, (-1, 3)).transpose(-1, -2).flatten(-2)


def tower_tensors(weights, model_type):
    for name, tensor in weights.items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name == "v.patch_embd.weight" and model_type == "qwen3_5":
            yield from [(name, tensor[:, :, 0]), (f"{name}.1", tensor[:, :, 1])]
        elif name == "v.patch_embd.weight" and model_type == "gemma4":
            yield name, by_channel(tensor).view(-1, 3, 16, 16)
        elif name == "v.patch_embd.weight" or "patch_norm.1" in name:
            yield name, by_channel(tensor)
        elif "position_embd" in name and model_type == "gemma4_unified":
            yield name, tensor.transpose(0, 1)
        else:
            yield name, tensor if tensor.dim() else tensor[None]


def write_mmproj(path, weights, config):
    tower, model_type = config["vision_config"], config["model_type"]

    def size(*keys):
        return next((tower[key] for key in keys if key in tower), 0)

    writer = gguf.GGUFWriter(path, "clip")
    is_qwen = model_type == "qwen3_5"
    writer.add_string(f"clip.{'' if is_qwen else 'vision.'}projector_type", PROJECTORS[model_type])
    writer.add_vision_patch_size(16)
    writer.add_vision_embedding_length(size("hidden_size", "mm_embed_dim"))
    writer.add_vision_feed_forward_length(size("intermediate_size"))
    writer.add_vision_block_count(size("num_hidden_layers", "depth"))
    writer.add_vision_head_count(size("num_attention_heads", "num_heads"))
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5 * is_qwen] * 3)
    writer.add_vision_image_std([0.5 if is_qwen else 1.0] * 3)
    for name, tensor in tower_tensors(weights, model_type):
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(source, folder):
    """Its tokenizer is only a list of tokens, so prompts must be ids."""
    folder.mkdir()
    weights, config = sample.read_saved(source)
    tower = {name: weights.pop(name) for name in list(weights) if "vis" in name}
    write_mmproj(folder / "mmproj-F32.gguf", tower, config)
    text = config["text_config"]
    text["model_type"] = text["model_type"].replace("_unified", "")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    keys = {"token_list": tokenizer.convert_ids_to_tokens(range(len(tokenizer)))}
    if config["model_type"] == "qwen3_5":
        weights = dict(as_stored(*each) for each in rearrange(weights, text, False).items())
        sections = [*text["rope_parameters"]["mrope_section"], 0]
        keys["attention.recurrent_layers"] = ["linear" in kind for kind in text["layer_types"]]
        keys |= ssm_keys(text) | {"rope_dimension_sections": sections}
    return to_gguf.convert(folder / "model.gguf", weights, config, lambda _: Type.F32, extra=keys)


@pytest.mark.parametrize("case", ["gemma4", "gemma4_clipped", "gemma4_unified", "qwen3_5"])
def test_mmproj(tmp_path, case):
    chat = two_images(multimodal.write_multimodal(tmp_path / "source", case))
    model = convert(chat.folder, tmp_path / "gguf")
    with Server(model, "--image-tokens", "70" if "gemma" in case else "256") as server:
        chat.assert_parity([], server.api.Prefill(prompt=chat.as_ids(), logprobs=True).logprobs)


def test_the_towers_of_several_models_need_a_choice(tmp_path):
    chat = two_images(multimodal.write_multimodal(tmp_path / "source", "qwen3_5"))
    model = convert(chat.folder, tmp_path / "gguf")
    other = shutil.copy(model.with_name("mmproj-F32.gguf"), model.with_name("mmproj-b-F32.gguf"))
    with Server(model) as server, refused("INVALID_ARGUMENT", "image"):
        assert "--mmproj is needed" in server.log()
        server.api.Prefill(prompt=chat.as_ids())
    with Server(model, "--mmproj", other, "--devices", "cpu,cpu") as server:
        chat.assert_parity([], server.api.Prefill(prompt=chat.as_ids(), logprobs=True).logprobs)
    assert "projector_type is missing" in sheaf("serve", model, "--mmproj", model, code=1).stderr
