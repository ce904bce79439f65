"""Damaged and oversized schemas get a grammar or a refusal. FUZZ_SECONDS and FUZZ_SEED set a long
run, in which ASAN_OPTIONS=hard_rss_limit_mb caps the memory."""

import itertools
import json
import os
import random
import time
from collections import Counter

from tests.schema.draws import draw_document, draw_pattern, draw_set, draw_value
from tests.schema.engine import grammar_of

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
KEYWORDS = ["type", "enum", "const", "format", "pattern", "multipleOf", "exclusiveMinimum", "$ref"]
KEYWORDS += ["items", "prefixItems", "additionalItems", "uniqueItems", "properties", "required"]
KEYWORDS += ["patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"]
KEYWORDS += ["allOf", "anyOf", "oneOf", "not", "if", "then", "dependencies", "discriminator", "$id"]
KEYWORDS += [end + noun for end in ("min", "max") for noun in ("imum", "Length", "Items")]
KEYWORDS += ["minProperties", "maxProperties"]
ODD = [-1, 0, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64, 1e308, -1e308, 5e-324, 99991, 1e-18]
ODD += ["", "\0", "\1", "#", "#/", "#/%", "#/$defs/shared", "#/anyOf/0", "uri", "date-time", "ipv6"]
ODD += [[], {}, [{}], [[]], True, False, None, {"$ref": "#"}, [{"$ref": "#"}], "é" * 500]
PIECES = [*"()[]{}|*+?^$.\\-,", "(?", "(?<", "(?=", "(?!", "[^", "\\p{L}", "\\P{", "\\u", "\\b"]
PIECES += ["\\W", "\\ud83d", "\\x{", "\\c", "{9}", "{0,999}", "{99999999999}", ".{20}", "é", "\0"]
NOTATIONS = [
    None,
    {"quote": '<|"|>'},
    {"before_key": "<p=", "after_key": ">\n", "after_value": "\n</p>\n"},
    {"before_key": "<", "after_json_key": "=", "after_value": "\n", "quote": "a"},
]


def damaged_pattern(rng):
    letters = list(draw_pattern(rng))
    for _ in range(rng.randrange(5)):
        letters.insert(rng.randint(0, len(letters)), rng.choice(PIECES))
    return "".join(letters)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for member in value.values() if isinstance(value, dict) else value:
            yield from containers(member)


def damaged_schema(rng):
    schema = (
        draw_document(rng)
        if rng.random() < 0.85
        else {"properties": {"a": draw_set(rng)}, "required": ["a"]}
    )
    for _ in range(rng.randrange(4)):
        target = rng.choice(list(containers(schema)))
        value = rng.choice(
            [rng.choice(ODD), rng.choice(ODD), draw_value(rng), damaged_pattern(rng)]
        )
        value = json.loads(json.dumps(value))
        if isinstance(target, dict):
            target[rng.choice(KEYWORDS + list(target) * 8)] = value
        else:
            target.append(value)
    return schema


def enlarged(rng, schema):
    size = rng.choice([3, 10, 25] + [300, 5000] * bool(SECONDS))
    kind, keyword = rng.randrange(5), rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"])
    if kind == 0:
        return schema | {keyword: [draw_document(rng) for _ in range(min(size, 300))]}
    if kind == 1:
        links = {str(i): {keyword: [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(size)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(size): schema, "shared": True}}
    if kind == 2:
        return {"type": "string", "pattern": damaged_pattern(rng) * size, "maxLength": size}
    if kind == 3:
        return {"pattern": "(" * size + damaged_pattern(rng) + rng.choice([")*", "){2,9}"]) * size}
    names = {f"{i}{'a' * rng.randrange(40)}": {"$ref": "#"} for i in range(size)}
    return schema | {"properties": names, "additionalProperties": True, "maxProperties": size}


def draw_grammar(rng):
    schema = damaged_schema(rng)
    if rng.random() < (0.05 if SECONDS else 0.01):
        schema = enlarged(rng, schema)
    arguments = {"arguments": schema, "strict": rng.random() < 0.3}
    part = rng.choice([{"schema": schema}, arguments, arguments, {"regex": damaged_pattern(rng)}])
    if rng.random() < 0.03:
        key = rng.choice(["any_of", "list", "text_without", "choices", "regex", "schema"])
        part = [part, {key: rng.choice([draw_value(rng), rng.choice(ODD)]), "between": part}]
    return grammar_of(part, rng.choice(NOTATIONS))


def test_no_grammar_crashes_or_hangs(engine):
    first, end = int(os.environ.get("FUZZ_SEED", 0)), time.monotonic() + SECONDS
    counts, slowest = Counter(), (0, 0)
    for seed in itertools.count(first):
        if time.monotonic() > end and seed >= first + 500:
            break
        rng = random.Random(seed)
        task = {"samples": 2, "steps": 30, "seed": seed, "cancel_after": rng.randrange(300)}
        try:
            answer = engine.ask(draw_grammar(rng), patience=60, **task)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        counts[answer.get("code", "OK")] += 1
        slowest = max(slowest, (max([answer["compile_seconds"], *answer["mask_seconds"]]), seed))
    print(counts, "the slowest call's seconds, and seed:", slowest)
    assert set(counts) <= {"OK", "INVALID_ARGUMENT", "CANCELLED"}
    assert min(counts["OK"], counts["INVALID_ARGUMENT"]) > 50
