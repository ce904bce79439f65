"""Runs a folder of the JSON Schema Test Suite, such as tests/draft2020-12, and prints counts.

A schema is enforced or refused. It is wrong if an invalid instance of it can be written, or if a
reply drawn at random is invalid. Valid instances that cannot be written are listed.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import jsonschema

from tests.schema.engine import Engine, Refused, parse, validator_of


def judge(engine, group, draft, counts, label):
    part, tests = {"schema": group["schema"]}, group["tests"]
    try:
        written = engine.writes(part, [test["data"] for test in tests])
        replies = engine.sample(part, 30)
    except Refused as refusal:
        if "nothing can match" not in str(refusal):
            print("refused:", label, refusal)
            return "refused"
        written, replies = [False] * len(tests), []
    validator = validator_of(group["schema"], draft)
    # Python's re has no \p or \c, and its \D and \W are not those of ECMA-262.
    replies = [] if re.search(r"\\[pcDW]", str(group["schema"])) else replies
    wrong = [reply for reply in replies if not validator.is_valid(parse(reply))]
    counts["random replies"] += len(replies)
    for test, is_written in zip(tests, written, strict=True):
        counts["valid instances" if test["valid"] else "invalid instances"] += 1
        if is_written and not test["valid"]:
            wrong.append(test["data"])
        if test["valid"] and not is_written:
            counts["valid instances not written"] += 1
            print("not written:", label, json.dumps(test["data"]))
    if wrong:
        print("wrong:", label, wrong[:3])
    return "wrong" if wrong else "enforced"


def main(folder):
    is_old = "draft7" in folder.parts
    draft = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
    counts = Counter(enforced=0, refused=0, wrong=0)
    with Engine() as engine:
        for path in sorted(folder.glob("*.json")):
            for group in json.loads(path.read_text()):
                label = f"{path.stem}, {group['description']}:"
                counts[judge(engine, group, draft, counts, label)] += 1
    print(dict(counts))
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
