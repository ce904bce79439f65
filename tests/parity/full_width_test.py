"""A few layers of published models at full width, on long texts.

It takes 14 GB of disk and 70 GB of GPU memory.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from tests.oracle import reference
from tests.parity.compare import TOKEN_BY_TOKEN, random_tokens, rms, score
from tools.synthetic.deepseek import Glm5Nvfp4
from tools.synthetic.folder import write_checkpoint
from tools.synthetic.gemma4 import Gemma4
from tools.synthetic.qwen3_5 import Qwen35

WAYS = {"in chunks": (), "token by token": TOKEN_BY_TOKEN}


def check_against_bf16(model: Gemma4 | Glm5Nvfp4 | Qwen35, length: int) -> None:
    tokens = random_tokens(length, model.vocab_size)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder, model)
        with ThreadPoolExecutor() as threads:
            runs = {how: threads.submit(score, folder, tokens, *it) for how, it in WAYS.items()}
            oracle = reference.load(folder, torch.bfloat16)
            usual = reference.logprobs_of(oracle, tokens)
        ours = {how: run.result() for how, run in runs.items()}
        if isinstance(model, Qwen35):  # It is stored in BF16, so widening it loses nothing.
            exact = reference.logprobs_of(oracle.float(), tokens)
        else:
            del oracle
            torch.cuda.empty_cache()
            exact = reference.logprobs(folder, tokens)

    for count in (length - 1, 1000):
        compare({how: each[-count:] for how, each in ours.items()}, usual[-count:], exact[-count:])


def compare(ours: dict[str, torch.Tensor], usual: torch.Tensor, exact: torch.Tensor) -> None:
    bar = rms(usual - exact)
    print(f"\nRMS error of the last {len(exact)} log-probabilities, against transformers in FP32")
    print(f"  transformers in BF16: {bar:.5f}")
    ratios = {how: rms(logprobs - exact) / bar for how, logprobs in ours.items()}
    for how, ratio in ratios.items():
        print(f"  Sheaf, {how}: {ratio * bar:.5f}, which is {ratio:.2f} times that")
    assert all(ratio <= 1.5 for ratio in ratios.values())


def test_error_is_near_that_of_bf16(capsys):
    with capsys.disabled():
        check_against_bf16(Gemma4(num_hidden_layers=6), 1500)


def test_a_recurrent_state_does_not_drift(capsys, monkeypatch):
    """The oracle can hold only a smaller vocabulary's logits, and only some queries' scores."""
    attend = modeling_qwen3_5_moe.eager_attention_forward

    def attend_in_parts(module, queries, keys, values, mask, **options):
        parts = zip(queries.split(1000, -2), mask.split(1000, -2), strict=True)
        results = [attend(module, own, keys, values, seen, **options)[0] for own, seen in parts]
        return torch.cat(results, 1), None

    monkeypatch.setattr(modeling_qwen3_5_moe, "eager_attention_forward", attend_in_parts)
    with capsys.disabled():
        check_against_bf16(Qwen35(num_hidden_layers=8, vocab_size=32768, quantized=False), 16000)


def test_glm5_past_its_indexers_top_k(capsys):
    """Three dense layers, and one with all 256 experts."""
    with capsys.disabled():
        check_against_bf16(Glm5Nvfp4(num_hidden_layers=4, vocab_size=32768), 3500)
