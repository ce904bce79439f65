"""Downloads from a mock hub, with `huggingface_hub` as the oracle for the cache's layout."""

import hashlib
import json
import os
import pty
import random
import subprocess
import time
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download, snapshot_download
from mock_hub import REPO, MockHub

RESOLVE = Path("tests/hub/resolve").absolute()
INDEX, SHARD, NESTED_SHARD = "model.safetensors.index.json", "a.safetensors", "x y/#b.safetensors"


def index_of(*shards):
    return json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(shards)}}).encode()


NEEDED = {
    "config.json": b"{}",
    "hf_quant_config.json": b"{}",
    "chat_template.jinja": b"",
    "tokenizer.json": b'{"model": {}}',
    INDEX: index_of(SHARD, NESTED_SHARD, SHARD),
    SHARD: random.Random(1).randbytes(200_000),
    NESTED_SHARD: random.Random(2).randbytes(1000),
}
FILES = NEEDED | {"README.md": b"#", "onnx/config.json": b"[]", "consolidated.safetensors": b"1"}
SHARD_HASH = hashlib.sha256(NEEDED[SHARD]).hexdigest()


class User:
    """Someone with an empty home folder, who uses the mock hub."""

    def __init__(self, home, hub):
        self.home, self.hub = home, hub
        self.cache = home / ".cache/huggingface/hub"
        self.folder = self.cache / "models--owner--model"
        self.python = {"endpoint": hub.url, "token": False, "cache_dir": self.cache}

    def start(self, model=REPO, stderr=subprocess.PIPE, **variables):
        env = {"HOME": self.home, "HF_ENDPOINT": self.hub.url + "/", **variables}
        return subprocess.Popen(
            [RESOLVE, model],
            env=env,
            cwd=self.home,
            text=True,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )

    def run(self, code, model, variables):
        process = self.start(model, **variables)
        output, self.log = process.communicate()
        assert process.returncode == code, output + self.log
        return output

    def resolve(self, model=REPO, **variables):
        return Path(self.run(0, model, variables))

    def failure(self, model=REPO, **variables):
        return self.run(3, model, variables)

    def leave_partial(self, data):
        (self.folder / "blobs").mkdir(parents=True)
        (self.folder / f"blobs/{SHARD_HASH}.incomplete").write_bytes(data)


@pytest.fixture
def hub():
    server = MockHub()
    server.publish(FILES)
    yield server
    server.close()


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def layout(folder):
    def describe(path):
        if path.is_symlink():
            return path.readlink()
        data = path.read_bytes()
        return json.loads(data) if path.parent.name == "trees" else (data, path.stat().st_mode)

    return {str(p.relative_to(folder)): describe(p) for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("revision", ["main", "refs/pr/1"])
def test_fetches_what_is_needed_into_the_standard_layout(user, hub, revision):
    hub.publish(FILES, revision)
    assert contents(user.resolve(f"{REPO}@{revision}")) == NEEDED
    assert "100%" in user.log and "\r" not in user.log
    options = user.python | {"cache_dir": user.home / "oracle", "revision": revision}
    oracle = Path(snapshot_download(REPO, allow_patterns=list(NEEDED), **options))
    assert layout(user.folder) == layout(oracle.parent.parent)


def test_reuses_the_files_of_huggingface_hub(user, hub):
    files = {name: hf_hub_download(REPO, name, **user.python) for name in NEEDED}
    path = Path(files["config.json"]).parent
    hub.requests.clear()
    assert user.resolve(HF_HUB_OFFLINE="1") == path
    assert not hub.requests
    assert user.resolve() == path
    assert all(request.path.startswith("/api/") for request in hub.requests)


def test_a_cached_model_needs_one_request_or_none(user, hub):
    path = user.resolve()
    hub.requests.clear()
    assert user.resolve(f"{REPO}@{path.name}") == user.resolve() == path
    assert len(hub.requests) == 1 and not user.log
    hub.close()
    assert user.resolve() == path
    assert "using the cached copy" in user.log


def test_an_update_reuses_blobs_and_takes_effect_only_when_whole(user, hub):
    old = user.resolve()
    changed = {"tokenizer.json": b"new"}
    hub.publish(FILES | changed)
    hub.faults["tokenizer.json"] = [403]
    assert user.resolve() == old
    assert "using the cached copy" in user.log and "tokenizer.json: the hub answered" in user.log
    assert user.resolve(HF_HUB_OFFLINE="1") == old
    new = f"{REPO}@{hub.refs['main']}"
    assert "the cache lacks" in user.failure(new, HF_HUB_OFFLINE="true")
    assert contents(user.resolve()) == NEEDED | changed
    assert hub.ranges(SHARD) == [None]


@pytest.mark.parametrize(
    ("where", "headers"), [("API", {"RateLimit": '"api";r=0;t=0'}), (SHARD, {"Retry-After": "1"})]
)
def test_pauses_as_long_as_the_hub_asks(user, hub, where, headers):
    hub.faults[where] = [headers]
    start = time.monotonic()
    assert contents(user.resolve()) == NEEDED
    assert time.monotonic() - start >= 1 and "a pause of 1 s" in user.log


def test_a_long_pause_is_not_taken(user, hub):
    hub.faults["API"] = [{"Retry-After": "3600"}]
    assert "HTTP 429, and asks for a pause of 3600 s" in user.failure()
    old = user.resolve()
    hub.publish(FILES | {"tokenizer.json": b"new"})
    hub.faults["tokenizer.json"] = [{"RateLimit": '"resolvers";r=0;t=299'}]
    assert user.resolve() == old and "a pause of 300 s" in user.log


def test_fetches_the_tokenizer_in_each_of_its_forms(user, hub):
    extras = {"added_tokens.json": b"{}", "additional_chat_templates/tool_use.jinja": b"t"}
    older = {"vocab.json": b"v", "merges.txt": b"m", "tokenizer.model": b"s"}
    older |= {"tiktoken.model": b"k", "tekken.json": b"t"}
    hub.publish(FILES | extras | older)
    path = user.resolve()
    assert contents(path) == NEEDED | extras
    (path / "added_tokens.json").unlink()
    assert user.resolve(HF_HUB_OFFLINE="1") == path and "lacks added_tokens.json" in user.log
    files = {name: data for name, data in NEEDED.items() if name != "tokenizer.json"} | older
    hub.publish(files)
    assert contents(user.resolve()) == files


def test_a_repository_with_an_adapter_is_refused(user, hub):
    hub.publish(FILES | {"adapter_config.json": b"{}"})
    assert "holds a PEFT adapter" in user.failure()


def test_a_token_that_cannot_be_read_is_an_error(user):
    assert "HF_TOKEN" in user.failure(HF_TOKEN="hf_one hf_two")


def test_a_deleted_blob_is_fetched_again(user):
    (user.resolve() / SHARD).resolve().unlink()
    assert contents(user.resolve()) == NEEDED


@pytest.mark.parametrize(
    ("partial", "faults", "ranges"),
    [
        (NEEDED[SHARD][:10], [], ["bytes=10-"]),
        (NEEDED[SHARD], [], []),
        (b"wrong", [], ["bytes=5-", None]),
        (NEEDED[SHARD] * 2, [], [None]),
        (NEEDED[SHARD][:10], ["no ranges"], ["bytes=10-", None]),
        (b"", [503, "cut", "cut"], [None, None, "bytes=100000-", "bytes=150000-"]),
    ],
    ids=["part", "whole", "wrong part", "too much", "no ranges", "poor link"],
)
def test_resumes_and_retries(user, hub, partial, faults, ranges):
    user.leave_partial(partial)
    hub.faults[SHARD] = list(faults)
    assert contents(user.resolve()) == NEEDED
    assert hub.ranges(SHARD) == ranges
    assert not list(user.folder.glob("blobs/*.incomplete"))


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json"])
@pytest.mark.parametrize(("fault", "words"), [("corrupt", "its hash"), ("longer", "it is longer")])
def test_wrong_bytes_never_enter_the_cache(user, hub, name, fault, words):
    hub.faults[name] = [fault]
    assert f"DATA_LOSS: {REPO}: {name}: {words}" in user.failure()
    assert contents(user.resolve()) == NEEDED


def test_waits_for_the_lock_of_huggingface_hub(user, hub):
    with FileLock(user.cache / f".locks/models--owner--model/{SHARD_HASH}.lock"):
        process = user.start()
        assert any(SHARD_HASH in line for line in process.stderr)
        (user.folder / f"blobs/{SHARD_HASH}").write_bytes(NEEDED[SHARD])
    assert contents(Path(process.communicate()[0])) == NEEDED
    assert hub.ranges(SHARD) == []


def test_processes_share_one_download(user, hub):
    for process in [user.start() for _ in range(4)]:
        assert contents(Path(process.communicate()[0])) == NEEDED
    assert hub.ranges(SHARD) == [None]


@pytest.mark.parametrize("from_file", [False, True])
def test_the_token_opens_the_gate_and_stays_at_the_hub(user, hub, from_file):
    hub.gate = "hf_made_up"
    assert "gated" in user.failure(HF_HOME="~/hf")
    if from_file:
        (user.home / "hf/token").write_text("\ufeffhf_made_up\r\n")
    path = user.resolve(HF_HOME="~/hf", HF_TOKEN="" if from_file else hub.gate)
    assert path.is_relative_to(user.home / "hf/hub") and contents(path) == NEEDED
    assert {request.authorization for request in hub.requests if request.is_storage} == {None}


@pytest.mark.parametrize(
    "name", ["../../../../../escaped", "{home}/escaped", "a/../../escaped", "a\nb"]
)
def test_a_shard_cannot_leave_its_snapshot(user, hub, name):
    name = name.format(home=user.home)
    hub.publish(FILES | {INDEX: index_of(name), name: b"1"})
    assert "is not in the repository" in user.failure()
    assert not list(user.home.rglob("escaped"))


def test_hashes_cannot_leave_the_cache(user, hub):
    hub.entry_changes["config.json"] = {"oid": "../../escaped"}
    assert "no valid hash and size for config.json" in user.failure()
    hub.refs["main"] = "../../escaped"
    assert "names no commit" in user.failure()
    assert not list(user.home.rglob("escaped*"))


def test_a_single_file_of_weights_or_none(user, hub):
    files = {"config.json": b"{}", "model.safetensors": b"1"}
    hub.publish(files)
    assert contents(user.resolve(HF_HUB_CACHE=user.home / "other")) == files
    assert (user.home / "other/models--owner--model").exists()
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b"1"})
    assert "neither model.safetensors nor" in user.failure()


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (b'{"quantization": {"bits": 4}}', [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]),
        (b"{}", ["model.safetensors"]),
    ],
    ids=["MLX", "one file"],
)
def test_a_stale_index_is_passed_over_as_in_a_folder(user, hub, config, weights):
    files = {"config.json": config, INDEX: index_of("model-00001-of-00009.safetensors")}
    files |= {name: name.encode() for name in weights}
    hub.publish(files | {"model/other.safetensors": b"1"})
    assert contents(user.resolve()) == contents(user.resolve(HF_HUB_OFFLINE="1")) == files


PARTS = [f"big/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
GGUFS = [
    "m-F16.gguf",
    "m-BF16.gguf",
    "m.Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    *PARTS,
]
COMPANIONS = [f"{kind}-m-Q4_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark")]
COMPANIONS += ["imatrix.gguf", "m.imatrix.gguf"]


@pytest.mark.parametrize(
    ("published", "suffix", "fetched"),
    [
        (GGUFS, ":f16", ["m-F16.gguf"]),
        (GGUFS, "@main:m.Q4_K_M.gguf", ["m.Q4_K_M.gguf"]),
        (GGUFS, ":Q8_0", PARTS),
        ([*COMPANIONS, "m-Q4_0.gguf", "m-Q8_0.gguf"], ":Q4_0", ["m-Q4_0.gguf"]),
        ([*COMPANIONS, "m-IQ4_XS-imatrix.gguf"], "", ["m-IQ4_XS-imatrix.gguf"]),
        (["mmproj-F16.gguf", "config.json", *PARTS], "", PARTS),
    ],
)
def test_takes_one_gguf_model(user, hub, published, suffix, fetched):
    folder = user.folder / "snapshots" / hub.publish({name: name.encode() for name in published})
    assert user.resolve(REPO + suffix) == folder / fetched[0]
    towers = [name for name in published if "mmproj" in name]
    assert sorted(str(p.relative_to(folder)) for p in folder.rglob("*.*")) == fetched + towers
    assert user.resolve(REPO + suffix, HF_HUB_OFFLINE="1") == folder / fetched[0]


@pytest.mark.parametrize(
    ("towers", "fetched"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"], ["mmproj-BF16.gguf"]),
        (["m.mmproj-Q8_0.gguf", "m.mmproj-f16.gguf"], ["m.mmproj-f16.gguf"]),
        (["mmproj-a-f16.gguf", "mmproj-b-f16.gguf"], []),
    ],
)
def test_takes_one_vision_tower(user, hub, towers, fetched):
    commit = hub.publish({name: name.encode() for name in ["m-Q4_0.gguf", *towers]})
    assert user.resolve() == user.folder / "snapshots" / commit / "m-Q4_0.gguf"
    assert [each.name for each in user.resolve().parent.glob("*mmproj*")] == fetched


def test_lists_the_gguf_files_to_choose_from(user, hub):
    hub.publish({name: b"" for name in GGUFS})
    assert "one of F16, BF16, Q4_K_M, Q4_K_M, Q8_0" in user.failure()
    assert "one of m.Q4_K_M.gguf, m-UD-Q4_K_M.gguf" in user.failure(REPO + ":q4_k_m")
    assert "no GGUF file fits" in user.failure(REPO + ":Q2_K")


def test_a_drafter_is_not_taken_for_the_model(user, hub):
    hub.publish({name: b"" for name in [*COMPANIONS, "m-Q8_0.gguf"]})
    assert user.failure(REPO + ":Q4_0").endswith("fits: write ID:FILE, where FILE is one of Q8_0")


def test_a_local_path_wins(user, hub):
    (user.home / REPO).mkdir(parents=True)
    assert user.resolve() == Path(REPO)
    assert not hub.requests


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("./modle", "nor a folder or file: No such file"),
        ("models/gemma/4", "nor a folder or file"),
        (f"{REPO}@../x", "not a Hugging Face ID[@REVISION]"),
        ("", "not a Hugging Face ID"),
        ("owner/modle", "check the spelling"),
        (f"{REPO}@v9", "no such branch"),
    ],
)
def test_explains_a_mistyped_model(user, model, words):
    message = user.failure(model)
    assert message.startswith(f"NOT_FOUND: {model}: ") and words in message
    assert not user.cache.exists()


def test_a_terminal_gets_a_bar(user):
    screen, terminal = pty.openpty()
    user.start(stderr=terminal).communicate()
    os.write(terminal, b"end\n")
    with open(screen, "rb") as lines, open(terminal, "rb"):
        assert b"######] 100%" in b"".join(iter(lines.readline, b"end\r\n"))
