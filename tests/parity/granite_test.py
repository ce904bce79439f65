"""A trained mixture of experts, with its experts in NVFP4, answers a chat on a GPU.

SHEAF_NVFP4_GRANITE names a folder that `write_nvfp4` has already written.
"""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.harness import DEVICE, GREEDY, Server, ids
from tests.oracle.reference import E2M1
from tests.parity.compare import rms

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France? Then describe that city's history in two paragraphs."
CHAT = {"chat": {"messages": [{"role": "user", "content": QUESTION}]}}


def nvfp4(module: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    groups = weight.float().unflatten(1, (-1, 16))
    whole_scale = groups.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * whole_scale)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    scaled = (groups / (scales.float() * whole_scale)[..., None]).flatten(1)
    sizes = torch.tensor(E2M1[:8])
    codes = torch.bucketize(scaled.abs(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (scaled < 0)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {
        f"{module}.weight": packed,
        f"{module}.weight_scale": scales,
        f"{module}.weight_scale_2": whole_scale,
    }


def write_nvfp4(folder: Path) -> Path:
    source = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model*"]))
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        block, _, bank = name.removesuffix(".weight").rpartition(".")
        parts = {"input_linear": ["gate", "up"], "output_linear": ["down"]}.get(bank)
        if not parts:
            tensors[name] = tensor
            continue
        for expert, weight in enumerate(tensor):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                tensors |= nvfp4(f"{block}.experts.{expert}.{part}_proj", rows)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    written = os.environ.get("SHEAF_NVFP4_GRANITE")
    return Path(written) if written else write_nvfp4(tmp_path_factory.mktemp("granite"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_answers_as_the_cpu_would(folder, ranks):
    options = ["--context", 1024, "--kv-tokens", 4096]
    with Server(folder, *options, "--devices", ",".join([DEVICE] * ranks)) as server:
        prompt = list(server.api.Tokenize(**CHAT).ids)
        replies = list(
            server.api.Decode(prompt=CHAT, sampling=GREEDY, max_tokens=256, logprobs=True)
        )
        tokens = [token for reply in replies for token in reply.tokens]
        scoring = {"prompt": ids(prompt + tokens), "logprobs": True, "logprobs_from": len(prompt)}
        ours = {
            "decode": [logprob for reply in replies for logprob in reply.logprobs],
            "prefill": server.api.Prefill(**scoring).logprobs,
        }
    with Server(folder, *options, "--devices", "cpu") as server:
        exact = torch.tensor(server.api.Prefill(**scoring).logprobs)

    assert "Paris" in "".join(reply.text for reply in replies) and len(tokens) > 100
    for how, logprobs in ours.items():
        error = rms(torch.tensor(logprobs) - exact)
        print(f"{ranks} ranks, {how}: RMS error {error:.3f} over {len(tokens)} tokens")
        assert error <= 0.05
