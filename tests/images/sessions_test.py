"""Images in the caches, in sessions and behind a coordinator."""

import contextlib

import pytest

from tests.cluster.cluster import Coordinator, Valkey, Worker, in_parallel
from tests.e2e.harness import EXACT, GREEDY, Server, assert_same_tokens, ids, refused, wait_for
from tests.images.calls import chat, picture

WORDS = "Tell me all that there is to say about this picture, and take your time. " * 3


def look(server, *parts, **fields):
    return server.decode(prompt=chat(*parts, WORDS), max_tokens=4, logprobs=True, **fields)


@pytest.mark.parametrize("case", ["gemma4", "qwen3_5"])
def test_images_of_one_size_share_no_page_and_the_same_image_hits(folder_of, tmp_path, case):
    keys = tmp_path / "keys"
    keys.write_text("ann aaaaaaaaaaaaaaaaaaaaaaaa\nbob bbbbbbbbbbbbbbbbbbbbbbbb\n")
    ann, bob = ({"metadata": [("authorization", f"Bearer {each * 24}")]} for each in "ab")
    first, second = picture(20, 320, 256), picture(21, 320, 256)
    with Server(folder_of(case), "--kv-tokens", 8192, "--api-keys", keys) as server:
        tokenized = [server.api.Tokenize(**chat(WORDS, each), **ann) for each in (first, second)]
        assert tokenized[0].ids == tokenized[1].ids
        (image,) = tokenized[0].images
        cold, other, again = (look(server, WORDS, each, **ann) for each in (first, second, first))
        assert other.last.usage.cached_tokens <= image.position
        assert again.last.usage.cached_tokens >= image.position + image.rows * image.columns
        assert other.logprobs != cold.logprobs and (again.logprobs == cold.logprobs or not EXACT)

        look(server, "In another place: ", first, **ann)
        assert server.metric("images_decoded_total") == 2
        assert look(server, WORDS, first, **bob).last.usage.cached_tokens == 0
        assert server.metric("images_decoded_total") == 3


@contextlib.contextmanager
def workers_of(model, *option_lists):
    with contextlib.ExitStack() as stack:
        yield in_parallel(lambda each: stack.enter_context(Worker(model, *each)), option_lists)


def test_a_session_keeps_its_images_through_the_loss_of_its_worker(gemma, server, tmp_path):
    def stored(field):
        return valkey.ask("HGET", f"sheaf:{{}}:{key}", field)

    prompt = chat(picture(22), WORDS, picture(23, 60, 200))
    expected = server.decode(prompt=prompt, max_tokens=12).tokens
    with (
        workers_of(gemma, [], []) as workers,
        Valkey(tmp_path) as valkey,
        Coordinator(workers, "--store", valkey.url) as one,
        Coordinator(workers, "--store", valkey.url) as other,
    ):
        key = one.api.Prefill(prompt=prompt).session_id
        assert stored("version") == b"2" and picture(22) in stored("images")
        start = other.decode(session_id=key, max_tokens=6)
        (used,) = (each for each in workers if each.metric("images_decoded_total"))
        assert start.last.usage.cached_tokens > 140 and used.metric("images_decoded_total") == 2
        used.kill()
        assert_same_tokens(start.tokens + one.decode(session_id=key, max_tokens=6).tokens, expected)

        one.api.Prefill(session_id=key, offset=2, prompt=ids([5]))
        assert stored("version") == b"1" and stored("images") == b""


def test_a_stream_with_an_image_is_routed_to_its_pages_and_survives_a_crash(gemma, server):
    prompt = chat(picture(24), WORDS)
    with workers_of(gemma, [], []) as workers, Coordinator(workers) as front:
        for _ in range(4):
            length = front.decode(prompt=prompt, max_tokens=1).last.usage.prompt_tokens
        (used,) = (each for each in workers if each.metric("images_decoded_total"))
        stream = front.api.Decode(prompt=prompt, sampling=GREEDY, ignore_eos=True)
        tokens = list(next(stream).tokens)
        used.kill()
        wait_for(lambda: front.metric("failovers_total") == 1)
        (other,) = set(workers) - {used}
        resumed_at = wait_for(lambda: other.metric("prompt_tokens_total")) - length
        while len(tokens) < resumed_at + 16:
            tokens += next(stream).tokens
        stream.cancel()
    assert_same_tokens(tokens, server.decode(prompt=prompt, max_tokens=len(tokens)).tokens)


def test_images_go_to_the_workers_that_take_them(gemma):
    with workers_of(gemma, [], ["--no-images"]) as workers, Coordinator(workers) as front:
        made = in_parallel(lambda seed: look(front, picture(seed)), range(8))
        assert all(len(each.tokens) == 4 for each in made)
        assert workers[0].metric("images_decoded_total") == 8


def test_a_session_is_cut_and_extended_around_its_images(server):
    def score(**fields):
        return server.decode(max_tokens=2, logprobs=True, **fields).logprobs

    parts = [picture(25), WORDS, picture(26)]
    whole = server.api.Tokenize(**chat(*parts), return_image_data=True)
    cut = whole.images[1].position - 3
    key = server.api.Prefill(prompt=chat(picture(25), WORDS, picture(27))).session_id
    with refused("INVALID_ARGUMENT", "inside the image"):
        server.api.Prefill(session_id=key, offset=cut + 4)
    rest = {"ids": whole.ids[cut:], "images": [{"data": whole.images[1].data, "position": 3}]}
    edited = score(session_id=key, offset=cut, prompt={"tokens": rest})
    expected = score(prompt=chat(*parts), cache_salt="cold")
    assert edited == expected or not EXACT


def test_a_session_s_images_count_against_the_store(gemma):
    data = picture(28) + bytes(400_000)
    with Server(gemma, "--kv-tokens", 1024) as server:
        made = server.api.Prefill(prompt=chat(data))
        assert server.metric("session_tokens") == pytest.approx(made.length + len(data) / 4, abs=20)
        server.api.Release(session_id=made.session_id)
        assert server.metric("session_tokens") == 0


def test_an_image_that_other_settings_sized_is_refused_and_not_misread(gemma, tmp_path):
    with (
        workers_of(gemma, [], ["--image-tokens", 140], ["--no-images"]) as workers,
        Valkey(tmp_path) as valkey,
        contextlib.ExitStack() as stack,
    ):
        coarse, fine, blind = (
            stack.enter_context(Coordinator([each], "--store", valkey.url)) for each in workers
        )
        for first, second, words in [
            (coarse, fine, "image 1: it was sized for other settings"),
            (fine, coarse, "image 1: it was sized for other settings"),
            (coarse, blind, "takes no images"),
        ]:
            key = first.api.Prefill(prompt=chat(picture(29))).session_id
            with refused("INVALID_ARGUMENT", words):
                second.decode(session_id=key, max_tokens=1)
            assert second is blind or look(second, picture(29), session_id=key).tokens
