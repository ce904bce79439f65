"""transformers as the oracle, on a GPU where there is one. Quantized weights are decoded here."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAINLY = {"attn_implementation": "eager", "experts_implementation": "eager"}
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]

torch.set_float32_matmul_precision("highest")  # no TF32
transformers.logging.disable_progress_bar()

Tensors = dict[str, torch.Tensor]


def read_shards(folder: Path) -> Tensors:
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = [load_file(folder / name) for name in set(index["weight_map"].values())]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def decode_nvfp4(tensors: Tensors, module: str) -> torch.Tensor:
    codes = tensors[f"{module}.weight"].to(DEVICE).long()
    values = torch.tensor(E2M1, device=DEVICE)[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    scales = tensors[f"{module}.weight_scale"].to(DEVICE).float().repeat_interleave(16, 1)
    return values * scales * tensors[f"{module}.weight_scale_2"].item()


@torch.no_grad()
def load_nvfp4_experts(folder: Path, dtype: torch.dtype) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **PLAINLY)
    tensors = {name.replace("language_model.", ""): it for name, it in read_shards(folder).items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for name, weight in model.state_dict().items():
        if bank := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            for expert in range(len(weight)):
                modules = [f"{bank[1]}.{expert}.{part}_proj" for part in bank[2].split("_")]
                weight[expert] = torch.cat([decode_nvfp4(tensors, module) for module in modules])
        else:
            weight.copy_(tensors[name])
    return model


def auto_model(config: transformers.PreTrainedConfig) -> type:
    """Some multimodal models have no class for text alone."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def load(
    folder: Path, dtype: torch.dtype = torch.float32, loader: type | None = None
) -> transformers.PreTrainedModel:
    if (folder / "hf_quant_config.json").exists():
        model = load_nvfp4_experts(folder, dtype)
    else:
        loader = loader or auto_model(transformers.AutoConfig.from_pretrained(folder))
        model = loader.from_pretrained(folder, dtype=dtype, **PLAINLY)
    # Gemma was trained with this factor rounded to BF16.
    embedding = model.get_input_embeddings()
    if hasattr(embedding, "embed_scale"):
        embedding.embed_scale = embedding.embed_scale.bfloat16().to(dtype)
    return model.to(DEVICE).eval()


@torch.no_grad()
def logprobs_of(model: transformers.PreTrainedModel, tokens: list[int]) -> torch.Tensor:
    """Teacher-forced, for each token after the first."""
    ids = torch.tensor([tokens], device=DEVICE)
    logits = model(ids, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[0, 1:, None]).flatten().cpu()


def logprobs(folder: Path, tokens: list[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return logprobs_of(load(folder, dtype), tokens)


class RoutingMargins(TorchFunctionMode):
    """While it is active, finds how near each token's routing comes to a tie, in any layer.

    A margin is the gap between the last chosen score and the next, over the spread of all scores.
    """

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.least = torch.full([token_count], torch.inf)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores, chosen = args[0].flatten(0, -2).cpu(), result.values.shape[-1]
            if chosen < scores.shape[-1]:
                ranked = scores.sort(descending=True).values
                # A grouped router gives -inf to the experts of the groups that it drops.
                spreads = torch.stack([row[row.isfinite()].std() for row in scores])
                margins = (ranked[:, chosen - 1] - ranked[:, chosen]) / spreads
                self.least = self.least.fmin(margins.view(len(self.least), -1).amin(-1))
        return result
