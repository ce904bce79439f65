"""Random schemas and patterns against jsonschema and `re`. SCHEMA_DRAWS sets how many."""

import os
import random
import re
from collections import Counter
from decimal import Decimal

from tests.schema.draws import STRINGS, draw_document, draw_pattern, draw_set, draw_value
from tests.schema.engine import Refused, parse, validator_of

DRAWS = int(os.environ.get("SCHEMA_DRAWS", 400))


def test_replies_are_valid_and_valid_values_can_be_written(engine):
    counts = Counter()
    for seed in range(DRAWS):
        rng = random.Random(seed)
        schema = draw_document(rng)
        validator = validator_of(schema)
        values = [draw_value(rng) for _ in range(30)]
        try:
            written = engine.writes({"schema": schema}, values)
            replies = engine.sample({"schema": schema}, 8, seed)
        except Refused as refusal:
            if "nothing can match" not in str(refusal):
                assert re.match(r'the schema: "\w+" ', str(refusal)), (schema, refusal)
                counts["refused"] += 1
                continue
            written, replies = [False] * len(values), []
        for value, is_written in zip(values, written, strict=True):
            assert is_written == validator.is_valid(value), (seed, schema, value)
        for reply in replies:
            assert validator.is_valid(parse(reply)), (seed, schema, reply)
        counts.update(values=sum(written), replies=len(replies))
    print(counts)
    assert counts["refused"] < DRAWS / 6 and min(counts["values"], counts["replies"]) > 3 * DRAWS


def test_no_set_repeats_a_value_or_runs_out_of_them(engine):
    counts = Counter()
    for seed in range(DRAWS // 4):
        rng = random.Random(seed)
        part = {"schema": draw_set(rng)}
        validator = validator_of(part["schema"])
        try:
            replies = engine.sample(part, 12, seed) + engine.sample(part, 1, 0, 20, verify=True)
        except Refused as refusal:
            assert re.match(r'the schema: ("(?!unique)|nothing can match)', str(refusal))
            continue
        for reply in replies:
            assert validator.is_valid(parse(reply)), (seed, part, reply)
        items = [draw_value(rng, 0) for _ in range(2)]
        items += [item for reply in replies for item in parse(reply)][:8]
        lists = [rng.choices(items, k=rng.randrange(5)) for _ in range(30)]
        lists = [each for each in lists if not re.search(r"\de", repr(each))]
        expected = [validator.is_valid(each) for each in lists]
        assert engine.writes(part, lists) == expected, (seed, part, lists)
        counts.update(long=sum(len(parse(reply)) > 2 for reply in replies), valid=sum(expected))
    assert min(counts["long"], counts["valid"]) > DRAWS / 4


def test_a_mask_is_what_accepting_each_token_gives(engine):
    replies = []
    for seed in range(DRAWS // 10):
        try:
            part = {"schema": draw_document(random.Random(seed))}
            replies += engine.sample(part, 1, seed, steps=30, verify=True)
        except Refused:
            continue
    for most in (3, 4, 7, 8, 17, 33, 50):  # either side of each slice of tokens
        part = {"schema": {"type": "string", "maxLength": most}}
        replies += engine.sample(part, 3, most, verify=True)
    assert len(replies) > 30


def test_a_regex_matches_what_python_matches(engine):
    matched = 0
    for seed in range(DRAWS):
        rng = random.Random(seed)
        pattern = draw_pattern(rng) + rng.choice(["", "\\b", "\\b.*", "\\B.+", "$"])
        pattern = rng.choice(["", "", ".*", ".*\\b"]) + pattern
        texts = STRINGS + ["".join(rng.choices("aabbc 1", k=rng.randrange(6))) for _ in range(30)]
        expected = [bool(re.fullmatch(pattern, text, re.ASCII)) for text in texts]
        try:
            assert engine.allows({"regex": pattern}, texts) == expected, (pattern, texts)
        except Refused as refusal:
            assert "at most 16 times" in str(refusal) or not any(expected), (pattern, refusal)
            continue
        for reply in engine.sample({"regex": pattern}, 4, seed, steps=12):
            assert re.fullmatch(pattern, reply, re.ASCII), (pattern, reply)
        matched += sum(expected)
    assert matched > DRAWS


def test_numbers_keep_their_bounds(engine):
    for seed in range(DRAWS // 4):
        rng = random.Random(seed)
        scale = 10.0 ** rng.choice([-30, -7, -2, 0, 0, 3, 12])
        ends = sorted(
            float(f"{rng.uniform(-9, 9) * scale:.{rng.choice([1, 3, 17])}g}") for _ in "ab"
        )
        keys = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": "number"} | dict(zip(keys, ends, strict=True))
        if ends[0] == ends[1]:
            continue
        near = [end * factor for end in ends for factor in (1, 1 + 2e-16, 1 - 2e-16, 10, 0.1, -1)]
        texts = [form.format(value) for value in near for form in ("{!r}", "{:.3e}", "{:.9f}")]
        texts = [text for text in texts if 0 != Decimal(text) == Decimal(repr(float(text)))]
        validator = validator_of(schema)
        assert engine.allows({"schema": schema}, texts) == [
            validator.is_valid(float(text)) for text in texts
        ], (schema, texts)
        for reply in engine.sample({"schema": schema}, 10, seed):
            assert validator.is_valid(parse(reply)), (schema, reply)
