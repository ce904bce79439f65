"""CPU time of compiles and masks, with the tokens of the tokenizer.json that is named."""

import json
import statistics
import sys

from tokenizers import Tokenizer

from tests.schema.engine import TOKENS, Engine

PROSE = "The river rises in the hills, and runs east for 240 km before it meets the sea. " * 5
WORDS = PROSE.replace(",", "").replace(".", "")


def string(**keywords):
    return {"type": "string"} | keywords


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


PERSON = record(
    name=string(maxLength=80),
    born=string(format="date"),
    height={"type": "number", "minimum": 0, "maximum": 3},
    tags={"type": "array", "items": string()},
    notes=string(),
)
ADA = {"name": "Ada King", "born": "1815-12-10", "height": 1.65, "tags": ["a", "b"], "notes": PROSE}
TREE = record(text=string(), children={"type": "array", "items": {"$ref": "#"}})
WIDE = {f"field_{i}": string() for i in range(500)}
CASES = {
    "a record": (PERSON, ADA),
    "any object": ({"type": "object"}, {"people": [ADA, ADA]}),
    "a tree": (TREE, {"text": "a", "children": [{"text": PROSE, "children": []}]}),
    "500 optional fields": ({"properties": WIDE}, dict.fromkeys(list(WIDE)[::25], "some text")),
    "an enum of 20,000": ({"enum": [f"item {i * 7919}" for i in range(20000)]}, "item 79190"),
    "a URL": (string(format="uri", maxLength=2083), "https://example.com/a/long/path?q=1&r=two"),
    "a set of strings": (
        {"items": string(), "uniqueItems": True},
        [f"{word} {i}" for i, word in enumerate(WORDS.split())],
    ),
    "maxLength": (string(maxLength=1000), PROSE),
} | {
    pattern: (string(pattern=pattern), WORDS)
    for pattern in [r"^.{1,1000}$", r"^(\S+\s*){1,200}$", r"^(\w+\s?){1,100}$", r"^[\p{L}\d ]+$"]
}


def main(path):
    tokenizer = Tokenizer.from_file(path)
    (first,) = tokenizer.encode("a", add_special_tokens=False).ids  # keeps a token's leading space
    texts = tokenizer.decode_batch([[first, id] for id in range(tokenizer.get_vocab_size())])
    tokens = [text[1:].encode() for text in texts if text[1:]] + TOKENS
    print(f"{len(tokens)} tokens; ms for the compile, and the mean and slowest mask; then again")
    with Engine(tokens, [1] * len(tokens)) as engine:
        for name, (schema, value) in CASES.items():
            print(f"{name:22}", end="")
            for _ in range(2):
                answer = engine.run({"schema": schema}, follow=[engine.tokenize(json.dumps(value))])
                assert answer["followed"] == [True]
                masks = answer["mask_seconds"]
                times = answer["compile_seconds"], statistics.mean(masks), max(masks)
                print(*(f"{1000 * each:8.3f}" for each in times), end="  ")
            print()


if __name__ == "__main__":
    main(sys.argv[1])
