"""Log-probabilities of tiny random models, on a text of four windows or more."""

import pytest

from tests.oracle.families import FAMILIES, write_family
from tests.oracle.tiny import VOCABULARY, write_tiny_gemma4
from tests.parity.compare import ON_CPU, TOKEN_BY_TOKEN, assert_parity, random_tokens

# On a GPU the few tokens whose routing tips the other way decide the error, so it takes more.
TOKENS = random_tokens(200 if ON_CPU else 500, VOCABULARY)


@pytest.mark.parametrize("options", [(), TOKEN_BY_TOKEN], ids=["in_chunks", "token_by_token"])
def test_gemma4_nvfp4(tmp_path, options):
    assert_parity(write_tiny_gemma4(tmp_path, tokenizer=False), TOKENS, *options)


@pytest.mark.parametrize("case", FAMILIES)
def test_family(tmp_path, case):
    assert_parity(write_family(tmp_path, case), TOKENS)
