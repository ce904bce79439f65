"""Log-probabilities of tiny random models, on a text of four windows or more."""

import pytest

from tests.oracle.families import FAMILIES, write_family
from tests.oracle.tiny import VOCABULARY, write_tiny_gemma4
from tests.parity.compare import ON_CPU, TOKEN_BY_TOKEN, assert_parity, random_tokens
from tools.synthetic.deepseek import Glm5Nvfp4
from tools.synthetic.folder import write_checkpoint

# On a GPU the few tokens whose routing tips the other way decide the error, so it takes more.
TOKENS = random_tokens(200 if ON_CPU else 500, VOCABULARY)


@pytest.mark.parametrize("options", [(), TOKEN_BY_TOKEN], ids=["in_chunks", "token_by_token"])
def test_gemma4_nvfp4(tmp_path, options):
    assert_parity(write_tiny_gemma4(tmp_path, tokenizer=False), TOKENS, *options)


def write_case(folder, case, **changes):
    """On a GPU, models with latent attention choose all experts. Their routed scale is so large
    that a few choices flipped by rounding would hide attention's error. GLM-4.5's cases test the
    same router."""
    settings = FAMILIES[case][2]
    text = settings.get("text_config", settings)
    if not ON_CPU and "kv_lora_rank" in text:
        changes |= {"num_experts_per_tok": text["n_routed_experts"], "n_group": 1, "topk_group": 1}
        changes = changes if text is settings else {"text_config": text | changes}
    return write_family(folder, case, **changes)


def test_glm5_nvfp4_token_by_token(tmp_path):
    write_checkpoint(tmp_path, Glm5Nvfp4().tiny())
    assert_parity(tmp_path, TOKENS, *TOKEN_BY_TOKEN)


def test_latent_attention_over_several_spans_of_keys(tmp_path):
    assert_parity(
        write_case(tmp_path, "glm4_moe_lite", max_position_embeddings=2048),
        random_tokens(1100, VOCABULARY),
    )


@pytest.mark.parametrize("case", FAMILIES)
def test_family(tmp_path, case):
    assert_parity(write_case(tmp_path, case), TOKENS)
