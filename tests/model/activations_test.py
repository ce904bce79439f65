"""FP8 activations, as the CPU rounds them, against compressed-tensors' simulation of them."""

from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from torch.overrides import TorchFunctionMode

from tests.model import sample
from tests.model.schemes import FLOAT8, SCHEMES
from tests.oracle import reference
from tests.parity.compare import random_tokens, rms, score

TOKENS = random_tokens(60, sample.VOCABULARY)


class Simulation(TorchFunctionMode):
    """Quantizes the inputs of linear modules, unless their weights have `spared_rows`."""

    def __init__(self, spared_rows: set[int], **arguments):
        super().__init__()
        self.spared_rows = spared_rows
        self.args = QuantizationArgs(**FLOAT8, dynamic=True, **arguments)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args[1]) not in self.spared_rows:
            inputs = args[0].reshape(1, -1, args[0].shape[-1])
            scale, zero = compute_dynamic_scales_and_zp(inputs, self.args, torch.nn.Identity())
            args = (fake_quantize(inputs, scale, zero, self.args).view_as(args[0]), *args[1:])
        return function(*args, **kwargs or {})


def write(folder: Path, scheme: str, change: dict) -> tuple[Path, Path]:
    """The checkpoint, and one of the weights that it stands for."""
    weights = sample.random_weights()
    weights |= {name: w / w.norm(dim=1, keepdim=True) for name, w in weights.items() if w.dim() > 1}
    stored, decoded = sample.quantize_all(weights, lambda _: SCHEMES[scheme])
    config = sample.CONFIG | {"num_experts_per_tok": sample.EXPERTS, "tie_word_embeddings": False}
    return (
        sample.save(folder / "stored", stored, config, SCHEMES[scheme].settings | change),
        sample.save(folder / "decoded", {name: w.float() for name, w in decoded.items()}, config),
    )


@pytest.mark.parametrize(
    ("scheme", "inputs"),
    [
        ("compressed_fp8_channel", {"strategy": "token"}),
        ("compressed_fp8_block", {"strategy": "group", "group_size": 128}),
        ("compressed_mxfp4", {"strategy": "token"}),
    ],
)
def test_no_further_from_fp32_than_the_producer(tmp_path, scheme, inputs):
    stored, decoded = write(tmp_path, scheme, {})
    exact = reference.logprobs(decoded, TOKENS)
    with Simulation({sample.VOCABULARY, sample.EXPERTS}, **inputs):
        simulated = reference.logprobs(decoded, TOKENS)
    rounded = score(stored, TOKENS, "--activations", "fp8")
    assert rms(rounded - exact) < 1.05 * rms(simulated - exact)
    # Only an input that lies all but halfway between two numbers may round the other way.
    # Unrelated errors would give about 1.
    assert (rounded - simulated).abs().median() < 0.2 * rms(simulated - exact)


@pytest.mark.parametrize(
    ("scheme", "option"), [("fp8_tensor", "auto"), ("fp8_tensor", "16"), ("modelopt_nvfp4", "fp8")]
)
def test_other_inputs_stay_as_they_are_on_the_cpu(tmp_path, scheme, option):
    stored, decoded = write(tmp_path, scheme, {"activation_scheme": "dynamic"})
    errors = score(stored, TOKENS, "--activations", option) - reference.logprobs(decoded, TOKENS)
    assert errors.abs().max() < 2e-4


def test_every_rank_rounds_its_inputs(tmp_path, monkeypatch):
    """Groups of 128 are the same on two ranks as on one."""
    stored, _ = write(tmp_path, "compressed_fp8_block", {})
    plain, rounded = (score(stored, TOKENS, "--activations", kind) for kind in ("16", "fp8"))
    monkeypatch.setattr("tests.parity.compare.DEVICES", "cpu,cpu")
    shared = score(stored, TOKENS, "--activations", "fp8")
    assert (shared - rounded).abs().median() < 0.2 * rms(rounded - plain)
