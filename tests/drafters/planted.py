"""Targets that mostly repeat their last token, and drafters of each kind that know it.

Each drafter has random weights but for one path, which carries the token to its head.
"""

import json
import shutil
from dataclasses import replace

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from tools.synthetic.drafters import DFlash, drafter_for
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import TINY, Gemma4, near
from tools.synthetic.qwen3_5 import Qwen35
from tools.synthetic.tokenizer import write_tokenizer

HIDDEN = TINY.hidden_size
SAME = np.eye(HIDDEN)
FIRST_HALF = np.eye(HIDDEN, 2 * HIDDEN)


class Repeating(Gemma4):
    """The head is the embedding, so a final norm of one sign has each token predict itself."""

    def tensors(self):
        for tensor in super().tensors():
            is_final = tensor.name.endswith("model.norm.weight")
            yield near(tensor.name, HIDDEN, 1.6, 0.1) if is_final else tensor


TARGET = Repeating(**vars(TINY))


def read_floats(folder):
    stored = [t for path in folder.glob("*.safetensors") for t in deserialize(path.read_bytes())]
    return {
        name: (np.frombuffer(t["data"], "<u2").astype("<u4") << 16).view("<f4").reshape(t["shape"])
        for name, t in stored
        if t["dtype"] == "BF16"
    }


def write(folder, config, tensors):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    floats = {name: np.ascontiguousarray(values, "<f4") for name, values in tensors.items()}
    save_file(floats, folder / "model.safetensors")
    return folder


def draw(folder, model):
    write_checkpoint(folder, model)
    return model.side_files()["config.json"], read_floats(folder)


def write_target(folder, **sizes):
    write_checkpoint(folder, replace(TARGET, **sizes))
    write_tokenizer(folder, TARGET.vocab_size)
    return folder


def write_assistant(folder, target):
    config, tensors = draw(folder, replace(drafter_for(TARGET, tiny=True), hidden_size=HIDDEN))
    config["text_config"]["max_position_embeddings"] = 64  # less than the tests' prompts
    embedding = read_floats(target)["model.language_model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = embedding
    tensors["pre_projection.weight"] = 4 * FIRST_HALF
    tensors["model.norm.weight"] = np.full(HIDDEN, 1.2)
    return write(folder, config, tensors)


def write_dflash(folder, _):
    """Each row takes the mean of the last few rows of the context and the block."""
    config, tensors = draw(folder, DFlash(TARGET, 1, 1, 1, HIDDEN, sliding_window=9))
    config |= {"layer_types": ["sliding_attention"], "max_position_embeddings": 64}
    # So small that the mask tokens' embeddings vanish beside the norm's epsilon.
    config["dflash_config"]["input_embedding_scale"] = 1e-5
    tensors["fc.weight"] = FIRST_HALF
    tensors["layers.0.self_attn.q_proj.weight"] = 0 * SAME
    tensors["layers.0.self_attn.v_proj.weight"] = SAME
    tensors["layers.0.self_attn.o_proj.weight"] = 10 * SAME
    return write(folder, config, tensors)


def write_eagle3(folder, _):
    """Each row attends to those with its own token. In SpecForge's layout."""
    config, stored = draw(folder, DFlash(TARGET, 1, 1, 1, HIDDEN))
    del config["dflash_config"], config["layer_types"]
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    config["max_position_embeddings"] = 64
    tensors = {
        name.replace("layers.0.", "midlayer.").replace(
            "hidden_norm", "midlayer.hidden_norm"
        ): values
        for name, values in stored.items()
        if "q_norm" not in name and "k_norm" not in name
    }
    tensors |= {f"midlayer.self_attn.{name}_proj.weight": FIRST_HALF for name in "qkv"}
    tensors["midlayer.self_attn.o_proj.weight"] = 10 * SAME
    tensors["norm.weight"] = np.full(HIDDEN, 1.2)
    return write(folder, config, tensors)


def write_hybrid(folder):
    """A Qwen3.5 with its MTP layer. Its norms multiply by 1 + weight."""
    config, tensors = draw(
        folder,
        replace(
            Qwen35(quantized=False).tiny(),
            hidden_size=128,
            intermediate_size=32,
            num_local_experts=8,
            num_experts_per_tok=2,
            linear_num_key_heads=1,
            linear_num_value_heads=1,
        ),
    )
    hidden, last = config["hidden_size"], f"model.layers.{config['num_hidden_layers'] - 1}."
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.norm.weight"] = np.full(hidden, -0.89)
    tensors |= {k.replace(last, "mtp.layers.0."): v for k, v in tensors.items() if last in k}
    tensors |= {
        f"mtp.pre_fc_norm_{name}.weight": np.zeros(hidden) for name in ("embedding", "hidden")
    }
    tensors["mtp.fc.weight"] = 4 * np.eye(hidden, 2 * hidden)
    tensors["mtp.norm.weight"] = np.full(hidden, -0.92)
    write_tokenizer(write(folder, config, tensors), config["vocab_size"])
    return folder


WRITERS = {"assistant": write_assistant, "dflash": write_dflash, "eagle3": write_eagle3}
KINDS = ["lookup", *WRITERS, "mtp"]


def write_pair(folder, kind, **sizes):
    """Returns the target, and what `--draft` should be."""
    if kind == "mtp":
        return write_hybrid(folder / "target"), "auto"
    target = write_target(folder / "target", **sizes)
    return target, WRITERS[kind](folder / kind, target) if kind in WRITERS else kind
