"""Folders that transformers has saved, and ways to edit and to run them."""

import atexit
import functools
import json
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.oracle import reference
from tests.oracle.families import write_family

SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, SCRATCH)
ABSENT = object()
TOKENS = random.Random(0).choices(range(512), k=80)


@functools.cache
def saved_model(case):
    return write_family(SCRATCH / case, case)


def read_json(path):
    return json.loads(path.read_text()) if path.exists() else {}


def edit_json(path, **changes):
    merged = read_json(path) | changes
    path.write_text(json.dumps({key: it for key, it in merged.items() if it is not ABSENT}))


def encode(model, texts=(), chats=()):
    """What the `encode` program answers, or its refusal as a string."""
    requests = json.dumps({"texts": list(texts), "chats": list(chats)})
    done = subprocess.run(
        ["tests/checkpoints/encode", model], input=requests, capture_output=True, text=True
    )
    assert done.returncode in (0, 3), done.stderr
    return done.stderr if done.returncode else json.loads(done.stdout)


def sheaf(command, model, *options, **variables):
    """What the command prints as JSON, or its refusal as a string."""
    done = subprocess.run(
        ["./sheaf", command, model, *map(str, options), "--devices=cpu", "--json"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode in (0, 1) and "Sanitizer" not in done.stderr, done.stderr
    return done.stderr if done.returncode else json.loads(done.stdout)


def score(model):
    return sheaf("score", model, "--prompt-ids", ",".join(map(str, TOKENS)))


def assert_scores(found, folder):
    """`found` has the log-probabilities that transformers gives for the folder."""
    assert isinstance(found, dict), found
    errors = torch.tensor(found["logprobs"]) - reference.logprobs(folder, TOKENS)
    assert errors.abs().max() < 1e-3
