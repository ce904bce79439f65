"""Chats with two images of unlike shapes, against transformers and its processor."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.e2e.harness import BEYOND_BUFFERS, DEVICE, Completion, Server, refused
from tests.oracle import multimodal
from tests.oracle.families import make_mtp
from tests.parity.compare import ON_CPU
from tests.parity.image_chats import SAMPLING, Chat, two_images

TWO_RANKS = ("--devices", f"{DEVICE},{DEVICE}")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    made = {}

    def chat_of(case):
        if case not in made:
            folder = multimodal.write_multimodal(tmp_path_factory.mktemp(case), case)
            made[case] = two_images(folder)
        return made[case]

    return chat_of


@pytest.mark.parametrize("case", multimodal.MULTIMODAL)
def test_whole(chats, case):
    chat = chats(case)
    with Server(chat.folder, "--draft", "none") as server:
        reply = chat.assert_scores_and_reply(server)
        assert reply.last.usage.cached_tokens > 0  # cached when the prompt was scored
        assert server.metric("images_encoded_total") == 2


# Such steps also cut a tower's layers into chunks of patches.
@pytest.mark.parametrize("case", multimodal.MULTIMODAL)
def test_in_chunks_with_drafts(chats, case):
    chat = chats(case)
    with Server(chat.folder, "--step-tokens", "23", "--draft", "lookup") as server:
        chat.assert_scores_and_reply(server)
        assert server.metric("draft_accepted_tokens_total") > 0


def test_mtp(chats, tmp_path):
    chat = chats("qwen3_5_moe")
    folder = shutil.copytree(chat.folder, tmp_path / "mtp")
    weights = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    save_file(weights | make_mtp(weights, config["text_config"]), folder / "model.safetensors")
    with Server(folder, "--draft", folder) as server:
        chat.assert_scores_and_reply(server)
        assert server.metric("draft_accepted_tokens_total") > 0


@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_after_a_preemption(chats, case):
    """A stream that nobody reads gives its slot to a call with another salt, which encodes anew."""
    chat = chats(case)
    with Server(chat.folder, "--max-streams", "1") as server:
        stream = server.unread_stream(
            prompt=chat.prompt, sampling=SAMPLING, top_logprobs=4, max_tokens=BEYOND_BUFFERS
        )
        first = next(stream)
        chat.decode(server, cache_salt="other")
        reply = Completion([first, *stream])
        assert server.metric("preemptions_total") > 0
        assert server.metric("images_encoded_total") == 4
    chat.assert_parity(reply.tokens, reply.logprobs)


@pytest.mark.skipif(ON_CPU, reason="only a GPU has other kernels for large towers")
@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_towers_of_full_width(tmp_path, case):
    """For Qwen, the second image has more patches than one chunk."""
    images = [multimodal.random_image(*size) for size in [(640, 480), (1400, 1600)]]
    chat = Chat(multimodal.write_multimodal(tmp_path, case, full_width=True), [*images, "Well?"])
    with Server(chat.folder) as server:
        chat.assert_scores_and_reply(server)


def test_a_device_too_small_for_the_tower_serves_text(chats):
    chat = chats("qwen3_5")
    small = ("--image-tokens", 30000, "--gpu-memory", "300MB" if ON_CPU else "1.5GB")
    with Server(chat.folder, *small) as server:
        assert "serving text only" in server.log()
        assert len(server.decode(prompt={"text": "Hello"}, max_tokens=2).tokens) == 2
        with refused("INVALID_ARGUMENT", "image"):
            server.api.Prefill(prompt=chat.prompt)


@pytest.mark.parametrize("case", ["gemma4", "gemma4_unified", "qwen3_5_moe"])
def test_two_ranks(chats, case):
    chat = chats(case)
    with Server(chat.folder, *TWO_RANKS, "--step-tokens", "50") as server:
        chat.assert_scores_and_reply(server)
