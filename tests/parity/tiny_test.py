"""Log-probabilities of tiny random models, on a text four times as long as their windows."""

import pytest

from tests.oracle.families import FAMILIES, write_family
from tests.oracle.tiny import VOCABULARY, write_tiny_gemma4
from tests.parity.compare import TOKEN_BY_TOKEN, assert_parity, random_tokens

TOKENS = random_tokens(200, VOCABULARY)


@pytest.mark.parametrize("options", [(), TOKEN_BY_TOKEN], ids=["in_chunks", "token_by_token"])
def test_gemma4_nvfp4(tmp_path, options):
    assert_parity(write_tiny_gemma4(tmp_path, tokenizer=False), TOKENS, *options)


@pytest.mark.parametrize("case", FAMILIES)
def test_family(tmp_path, case):
    assert_parity(write_family(tmp_path, case), TOKENS)
