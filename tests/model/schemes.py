"""Each way of quantizing a matrix, with its producer's own package as the oracle.

A scheme gives a module's tensors by suffix, and the weights that the producer reads back from them.
GPTQ's producers are heavy packages, so its layout is packed with compressed-tensors' packer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, Tensor]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Scheme:
    settings: dict  # the config's quantization_config
    quantize: Callable[[Tensor], tuple[Tensors, Tensor]]


def dense(dtype: torch.dtype) -> Scheme:
    return Scheme({}, lambda weight: ({"weight": weight.to(dtype)}, weight.to(dtype).float()))


def extremes(weight: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each block, which may be cut short by an edge."""
    pool = torch.nn.MaxPool2d(block, ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def fp8(block: int | None, scale_name: str, scale_dtype=torch.float32, dtype=E4M3) -> Scheme:
    """DeepSeek's and Qwen's kind."""

    def quantize(weight):
        size = (block, block) if block else weight.shape
        scale = extremes(weight.abs(), size)[1] / torch.finfo(dtype).max * 2.1
        scale = scale.to(scale_dtype)
        spread = scale.float().repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)
        padded = torch.zeros_like(spread)
        padded[: weight.shape[0], : weight.shape[1]] = weight
        codes = (padded / spread).to(dtype)
        decoded = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        whole = slice(weight.shape[0]), slice(weight.shape[1])
        stored = {"weight": codes[whole], scale_name: scale if block else scale.reshape(())}
        return stored | ({} if block else {"input_scale": torch.ones(())}), decoded[whole]

    return Scheme({"quant_method": "fp8", "weight_block_size": block and [block, block]}, quantize)


def modelopt(algorithm: str) -> Scheme:
    def quantize(weight):
        if algorithm == "NVFP4":
            packed, scale, global_scale = NVFP4QTensor.quantize(weight, 16)
            stored = {
                "weight_scale": scale,
                "weight_scale_2": global_scale,
                "input_scale": torch.ones(()),
            }
            arguments = {"scale": scale, "double_scale": global_scale, "block_sizes": {-1: 16}}
        elif algorithm == "MXFP8":
            packed, scale = MXFP8QTensor.quantize(weight)
            stored, arguments = {"weight_scale": scale}, {"scale": scale}
        elif algorithm == "FP8_PB_WO":
            blocks = {-1: 128, -2: 128}
            packed, scale = FP8QTensor.quantize(weight, block_sizes=blocks)
            stored = {"weight_scale": scale[:, None, :, None]}
            arguments = {"scale": scale, "block_sizes": blocks}
        else:
            packed, scale = FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
            stored, arguments = {"weight_scale": scale.squeeze()}, {"scale": scale}
        return stored | {"weight": packed._quantized_data}, packed.dequantize(
            torch.float32, **arguments
        )

    return Scheme({"quant_method": "modelopt", "quant_algo": algorithm}, quantize)


def compressed(layout: str, dtype=torch.bfloat16, **arguments) -> Scheme:
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        rows, columns = weight.shape
        block = args.block_structure or (1, args.group_size or columns)
        low, high = extremes(weight, (rows, columns) if args.strategy == "tensor" else tuple(block))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.to(dtype), "weight_zero_point": zero}
        stored = compressor.compress(state, scheme)
        # Its results have the type of the scales, so widening those shows every bit.
        scale = stored["weight_scale"]
        widened = stored | {"weight_scale": scale.float() if scale.element_size() > 1 else scale}
        return stored, compressor.decompress(widened, scheme)["weight"]

    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json")}
    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"all": group},
    }
    return Scheme(settings, quantize)


def packed(bits: int, **arguments) -> Scheme:
    return compressed("pack-quantized", num_bits=bits, **arguments)


def act_ordered(plain: Scheme, bits: int, group: int) -> Scheme:
    """As releases of compressed-tensors that had `weight_g_idx` wrote it."""

    def quantize(weight):
        order = torch.randperm(weight.shape[1])
        back = order.argsort()
        stored, decoded = plain.quantize(weight[:, order])
        codes = unpack_from_int32(stored["weight_packed"], bits, weight.shape)[:, back]
        stored |= {
            "weight_packed": pack_to_int32(codes, bits),
            "weight_g_idx": (back // group).int(),
        }
        return stored, decoded[:, back]

    return Scheme(plain.settings, quantize)


def renamed(plain: Scheme, settings: dict, **names: str) -> Scheme:
    def quantize(weight):
        stored, decoded = plain.quantize(weight)
        return {names.get(name, name): tensor for name, tensor in stored.items()}, decoded

    return Scheme(settings, quantize)


def gpt_oss_mxfp4() -> Scheme:
    def quantize(weight):
        stored, _ = SCHEMES["compressed_mxfp4"].quantize(weight)
        blocks, scales = stored["weight_packed"].unflatten(1, (-1, 16)), stored["weight_scale"]
        decoded = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
        return {"blocks": blocks, "scales": scales}, decoded[0].T

    return Scheme({"quant_method": "mxfp4"}, quantize)


def from_mlx(array: mx.array) -> Tensor:
    if array.dtype == mx.bfloat16:
        return from_mlx(array.astype(mx.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def mlx(bits: int, group: int, mode: str = "affine", dtype=mx.bfloat16) -> Scheme:
    settings = {"group_size": group, "bits": bits, "mode": mode}

    def quantize(weight):
        codes, *terms = mx.quantize(mx.array(weight.float().numpy()).astype(dtype), **settings)
        widened = [term.astype(mx.float32) if mode == "affine" else term for term in terms]
        decoded = mx.dequantize(codes, *widened, **settings, dtype=mx.float32)
        stored = zip(("weight", "scales", "biases"), (codes, *terms), strict=False)
        return {name: from_mlx(array) for name, array in stored}, from_mlx(decoded)

    return Scheme(settings, quantize)


def pack_unsigned(codes: Tensor, bits: int) -> Tensor:
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits: int, group: int, zeros_as="wrapped", *, sym=False, desc_act=False, **more) -> Scheme:
    """Each field of `zeros_as` "wrapped" or "unwrapped" is a zero less one. Those "by word" have
    had a constant taken from each word, and "plain" ones are as they are.
    """

    def quantize(weight):
        rows, columns = weight.shape
        size = columns if group == -1 else group
        groups = (torch.randperm(columns) if desc_act else torch.arange(columns)) // size
        shape = rows, int(groups.max()) + 1
        zeros = torch.randint(2**bits, shape) + (zeros_as == "unwrapped")
        zeros = torch.full(shape, 2 ** (bits - 1)) if sym else zeros
        scales = (weight.std() * (2 + torch.rand(shape)) / 2**bits).half()
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        words = pack_unsigned((zeros.T - int("wrapped" in zeros_as)) % 2**bits, bits)
        if zeros_as == "by word" and bits == 3:
            for first, taken in enumerate([0x24924924, 0x92492492, 0x49249249]):
                words[:, first::3] -= taken
        elif zeros_as == "by word":
            words -= (2**32 - 1) // (2**bits - 1)
        stored = {"qweight": pack_unsigned(codes, bits).T, "qzeros": words, "scales": scales.T}
        stored |= {"g_idx": groups.int(), "bias": torch.zeros(rows).half()}
        return stored, (codes - zeros[:, groups]) * scales[:, groups].float()

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return Scheme(settings | {"sym": sym, "desc_act": desc_act} | more, quantize)


def gptqmodel(release: str) -> dict:
    return {"meta": {"quantizer": ["optimum:2.1.0", f"gptqmodel:{release}"]}}


def awq(group: int) -> Scheme:
    """Random words, as compressed-tensors' converter from AutoAWQ reads them."""

    def quantize(weight):
        rows, columns = weight.shape
        codes, zeros = (
            torch.randint(-(2**31), 2**31, (count, rows // 8), dtype=torch.int32)
            for count in (columns, columns // group)
        )
        scales = (weight.std() * (0.1 + 0.1 * torch.rand(columns // group, rows))).half()
        q, z = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(codes, zeros, 4), 4)
        decoded = (
            (q & 15) - (z & 15).repeat_interleave(group, 0)
        ) * scales.float().repeat_interleave(group, 0)
        return {"qweight": codes, "qzeros": zeros, "scales": scales}, decoded.T

    return Scheme(
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group,
            "zero_point": True,
            "version": "GEMM",
        },
        quantize,
    )


FLOAT8 = {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4}
MICROSCALED = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
MXFP4 = compressed("mxfp4-pack-quantized", **FLOAT4, **MICROSCALED)

SCHEMES = {
    "bf16": dense(torch.bfloat16),
    "f16": dense(torch.float16),
    "f32": dense(torch.float32),
    "fp8_block": fp8(128, "weight_scale_inv"),
    "fp8_block_bf16_scales": fp8(128, "weight_scale_inv", torch.bfloat16),
    "fp8_block_e8m0_scales": fp8(128, "scale", torch.float8_e8m0fnu),
    "fp8_block_e5m2": fp8(64, "weight_scale_inv", dtype=E5M2),
    "fp8_tensor": fp8(None, "weight_scale"),
    "fp8_tensor_named_inv": fp8(None, "weight_scale_inv", torch.float16),
    "fp8_tensor_e5m2": fp8(None, "weight_scale", dtype=E5M2),
    "modelopt_fp8_tensor": modelopt("FP8"),
    "modelopt_fp8_channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt_fp8_block": modelopt("FP8_PB_WO"),
    "modelopt_nvfp4": modelopt("NVFP4"),
    "modelopt_mxfp8": modelopt("MXFP8"),
    "compressed_fp8_tensor": compressed("float-quantized", **FLOAT8, strategy="tensor"),
    "compressed_fp8_channel": compressed("float-quantized", **FLOAT8, strategy="channel"),
    "compressed_fp8_block": compressed(
        "float-quantized", **FLOAT8, strategy="block", block_structure=[128, 128]
    ),
    "compressed_nvfp4": compressed(
        "nvfp4-pack-quantized", **FLOAT4, strategy="tensor_group", group_size=16, scale_dtype=E4M3
    ),
    "compressed_mxfp4": MXFP4,
    "compressed_mxfp8": compressed("mxfp8-quantized", **FLOAT8, **MICROSCALED),
    "compressed_int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "compressed_int8_asymmetric": compressed(
        "int-quantized", num_bits=8, strategy="tensor", symmetric=False
    ),
    "compressed_packed4": packed(4, group_size=128),
    "compressed_packed4_asymmetric": packed(4, group_size=32, symmetric=False),
    "compressed_packed4_act_order": act_ordered(packed(4, group_size=32), 4, 32),
    "compressed_packed3_asymmetric": packed(3, group_size=64, symmetric=False),
    "compressed_packed8": packed(8, strategy="channel", dtype=torch.float16),
    "compressed_packed8_asymmetric": packed(8, strategy="channel", symmetric=False),
    "quark_mxfp4": renamed(MXFP4, {"quant_method": "quark"}, weight_packed="weight"),
    "gpt_oss_mxfp4": gpt_oss_mxfp4(),
    "mlx_2": mlx(2, 32),
    "mlx_3": mlx(3, 64, dtype=mx.float16),
    "mlx_4": mlx(4, 64),
    "mlx_5": mlx(5, 128),
    "mlx_6": mlx(6, 32, dtype=mx.float16),
    "mlx_8": mlx(8, 64),
    "mlx_nvfp4": mlx(4, 16, "nvfp4"),
    "mlx_mxfp4": mlx(4, 32, "mxfp4"),
    "mlx_mxfp8": mlx(8, 32, "mxfp8"),
    "gptq_4": gptq(4, 128, sym=True),
    "gptq_4_asymmetric": gptq(4, 64, "by word", **gptqmodel("7.7.0")),
    "gptq_4_v2": gptq(4, 32, "plain", checkpoint_format="gptq_v2"),
    "gptq_4_act_order": gptq(4, 32, desc_act=True),
    "gptq_3_act_order": gptq(3, 96, "unwrapped", desc_act=True),  # its last group is short
    "gptq_2": gptq(2, 32),
    "gptq_8_channel": gptq(8, -1),
    "awq": awq(32),
}
