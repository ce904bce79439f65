"""Tiny random checkpoints that take images, saved by transformers with their processors."""

import copy
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.oracle import reference
from tests.oracle.families import FAMILIES, HYBRID, HYBRID_MOE, SIZES, gemma4_text, randomize
from tools.synthetic.tokenizer import IMAGE_TEMPLATE, write_tokenizer

GEMMA_TOKENS = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
}
TEXT_TOKENS = SIZES["vocab_size"] - len(GEMMA_TOKENS)

# Heads of 72 and of 64 are those of the published towers.
GEMMA_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "position_embedding_size": 1024,
    "standardize": True,
}
CLIPPED_TOWER = GEMMA_TOWER | {"head_dim": 64, "standardize": False, "use_clipped_linears": True}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 144,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "out_hidden_size": SIZES["hidden_size"],
}
QWEN_TEXT = {
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}

# Each case's model type, text config and vision config.
MULTIMODAL = {
    "gemma4": ("gemma4", gemma4_text(), GEMMA_TOWER),
    "gemma4_clipped": (
        "gemma4",
        FAMILIES["gemma4_shared"][2] | {"use_bidirectional_attention": None},
        CLIPPED_TOWER,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        gemma4_text(enable_moe_block=False),
        {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80},
    ),
    "qwen3_5": ("qwen3_5", HYBRID | QWEN_TEXT, QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID_MOE | QWEN_TEXT, QWEN_TOWER),
}


FULL_WIDTH = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}


def make_processor(folder: Path, model_type: str, full_width: bool) -> transformers.ProcessorMixin:
    """An image gets up to 70 tokens in Gemma and 256 in Qwen; at `full_width`, 280 and 4,096."""
    write_tokenizer(folder, TEXT_TOKENS)
    tokens = QWEN_TOKENS if model_type.startswith("qwen") else GEMMA_TOKENS
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder, extra_special_tokens=tokens)
    if model_type.startswith("qwen"):
        images = transformers.Qwen2VLImageProcessor(
            size={"shortest_edge": 4 * 32 * 32, "longest_edge": 1 << (22 if full_width else 18)},
            patch_size=16,
            image_mean=[0.5] * 3,
            image_std=[0.5] * 3,
        )
        template = IMAGE_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        videos = transformers.Qwen3VLVideoProcessor()
        return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
    name = "Gemma4Unified" if model_type == "gemma4_unified" else "Gemma4"
    return getattr(transformers, f"{name}Processor")(
        getattr(transformers, f"{name}AudioFeatureExtractor")(),
        getattr(transformers, f"{name}ImageProcessor")(max_soft_tokens=280 if full_width else 70),
        tokenizer,
        getattr(transformers, f"{name}VideoProcessor")(),
        chat_template=IMAGE_TEMPLATE.replace("IMAGE", "<|image|>"),
    )


def randomize_tower(name: str, weight: torch.Tensor) -> None:
    if name.endswith(("_min", "_max")):  # Each bound cuts off a good share of the values.
        weight.uniform_(0.7, 1.5).mul_(1 if name.endswith("_max") else -1)
    elif name.endswith("patch_embed.proj.weight"):
        weight.normal_(0, weight[0].numel() ** -0.5)
    elif "pos" in name and weight.dim() > 1:
        weight.normal_(0, 0.5)
    else:
        randomize(name, weight)


def write_multimodal(folder: Path, case: str, full_width: bool = False) -> Path:
    """With a tokenizer, a chat template and a processor. `full_width` is that of the tower."""
    folder.mkdir(exist_ok=True)
    model_type, text, vision = copy.deepcopy(MULTIMODAL[case])
    vision |= {key: size for key, size in FULL_WIDTH.items() if full_width and key in vision}
    processor = make_processor(folder, model_type, full_width)
    processor.save_pretrained(folder)
    tokens = QWEN_TOKENS if model_type.startswith("qwen") else GEMMA_TOKENS
    ids = {
        f"{name}_id": processor.tokenizer.convert_tokens_to_ids(token)
        for name, token in tokens.items()
    }
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, **ids
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        (randomize if "language_model" in name else randomize_tower)(name, weight)
    model.save_pretrained(folder)
    return folder


def random_image(width: int, height: int, seed: int = 0) -> Image.Image:
    """Coloured blotches, which a resize doesn't average away as it would noise."""
    coarse = np.random.default_rng(seed).integers(256, size=(9, 11, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def process(folder: Path, messages: list[dict]) -> transformers.BatchFeature:
    """An image is a part such as {"type": "image", "image": a PIL image}."""
    return transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
def all_logprobs(
    folder: Path,
    prompt: transformers.BatchFeature,
    reply: list[int],
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Of every token of the vocabulary, after each token of the prompt and of the reply."""
    model = reference.load(folder, dtype, transformers.AutoModelForImageTextToText)
    more = torch.tensor([reply], dtype=torch.long)
    inputs = dict(prompt) | {
        "input_ids": torch.cat([prompt["input_ids"], more], 1),
        "mm_token_type_ids": torch.cat([prompt["mm_token_type_ids"], 0 * more], 1),
        "attention_mask": None,
    }
    inputs = {key: value.to(model.device) for key, value in inputs.items() if value is not None}
    if model.config.model_type == "gemma4_unified":
        # Its `forward` alone would let global layers see ahead in an image too, unlike `generate`.
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embedded, None, None, None, inputs["mm_token_type_ids"]
        )
    return model(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()
