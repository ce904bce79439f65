"""The published checkpoints that can be imitated, by name."""

from dataclasses import replace
from pathlib import Path

from tools.synthetic.decoders import FolderDecoder, GptOssMxfp4, MixtralFp8, Qwen3Awq
from tools.synthetic.deepseek import DeepseekV32Nvfp4, Glm5Nvfp4, GlmFlashFp8
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import Gemma4, Gemma4Fp8
from tools.synthetic.gemma4_e4b import Gemma4E4B
from tools.synthetic.gguf import GgufDecoder, GptOssGguf, Qwen3MoeQ4KM, write_gguf
from tools.synthetic.nemotron import NemotronNvfp4
from tools.synthetic.qwen3_5 import QWEN36_27B, Qwen35

Model = Gemma4 | FolderDecoder | GgufDecoder

GPT_OSS_20B = GptOssMxfp4(
    num_hidden_layers=24,
    vocab_size=201088,
    max_position_embeddings=131072,
    hidden_size=2880,
    intermediate_size=2880,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    rope_theta=1.5e5,
    rms_norm_eps=1e-5,
    num_local_experts=32,
    num_experts_per_tok=4,
    sliding_window=128,
)

MODELS: dict[str, Model] = {
    "gemma-4-26b-nvfp4": Gemma4(),
    "gemma-4-26b-fp8": Gemma4Fp8(),
    "qwen3-30b-gguf": Qwen3MoeQ4KM(
        num_hidden_layers=48,
        vocab_size=151936,
        max_position_embeddings=40960,
        hidden_size=2048,
        intermediate_size=768,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        rope_theta=1e6,
        rms_norm_eps=1e-6,
        num_local_experts=128,
        num_experts_per_tok=8,
    ),
    "gpt-oss-20b-gguf": GptOssGguf(**vars(GPT_OSS_20B)),
    "gpt-oss-20b-mxfp4": GPT_OSS_20B,
    "gpt-oss-120b-mxfp4": replace(GPT_OSS_20B, num_hidden_layers=36, num_local_experts=128),
    "gemma-4-e4b": Gemma4E4B(),
    "glm-4.7-flash-fp8": GlmFlashFp8(),
    "glm-5-nvfp4": Glm5Nvfp4(),
    "deepseek-v3.2-nvfp4": DeepseekV32Nvfp4(),
    "nemotron-3-nano-nvfp4": NemotronNvfp4(),
    "qwen3.6-35b-fp8": Qwen35(mtp_num_hidden_layers=1),
    "qwen3.6-27b-fp8": QWEN36_27B,
    "qwen3-8b-awq": Qwen3Awq(
        num_hidden_layers=36,
        vocab_size=151936,
        max_position_embeddings=40960,
        hidden_size=4096,
        intermediate_size=12288,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        rope_theta=1e6,
        rms_norm_eps=1e-6,
    ),
    "mixtral-8x7b-fp8": MixtralFp8(
        num_hidden_layers=32,
        vocab_size=32000,
        max_position_embeddings=32768,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        rope_theta=1e6,
        rms_norm_eps=1e-5,
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
}


def write_model(path: Path, model: Model, seed: int = 0) -> None:
    if isinstance(model, GgufDecoder):
        write_gguf(path, model, seed)
    else:
        write_checkpoint(path, model, seed)
