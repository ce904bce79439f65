"""Six layers of Gemma 4 26B-A4B NVFP4 at full width, on a text longer than its window.

It takes 5 GB of disk and 30 GB of GPU memory.
"""

import tempfile
from pathlib import Path

import torch

from tests.oracle import reference
from tests.parity.compare import TOKEN_BY_TOKEN, random_tokens, rms, score
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import Gemma4


def check_against_bf16(model: Gemma4, length: int) -> None:
    tokens = random_tokens(length, model.vocab_size)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder, model)
        ours = {
            "in chunks": score(folder, tokens),
            "token by token": score(folder, tokens, *TOKEN_BY_TOKEN),
        }
        usual = reference.logprobs(folder, tokens, torch.bfloat16)
        exact = reference.logprobs(folder, tokens)

    bar = rms(usual - exact)
    print(f"\nRMS error of {length - 1} log-probabilities, against transformers in FP32")
    print(f"  transformers in BF16: {bar:.5f}")
    ratios = {how: rms(logprobs - exact) / bar for how, logprobs in ours.items()}
    for how, ratio in ratios.items():
        print(f"  Sheaf, {how}: {ratio * bar:.5f}, which is {ratio:.2f} times that")
    assert all(ratio <= 1.5 for ratio in ratios.values())


def test_error_is_near_that_of_bf16(capsys):
    with capsys.disabled():
        check_against_bf16(Gemma4(num_hidden_layers=6), 1500)
