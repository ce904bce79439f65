"""Decoding against Pillow, and resizing against transformers' processors, both to the bit."""

import json
import os
import random
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import transformers
from PIL import Image
from transformers.image_utils import load_image

from tests.images import files

DRIVER = os.environ["SHEAF_IMAGE_DRIVER"]
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


def write(folder, contents):
    paths = [folder / str(name) for name in contents]
    for path, data in zip(paths, contents.values(), strict=True):
        path.write_bytes(data)
    return paths


def drive(*arguments):
    done = subprocess.run([DRIVER, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def convert(paths, *command):
    """Each file's pixels, or its error."""
    results = []
    for path, line in zip(paths, drive(*(command or ["decode"]), *paths), strict=True):
        if line[0].isdigit():
            width, height = map(int, line.split())
            line = np.fromfile(f"{path}.rgb", np.uint8).reshape(height, width, 3)
        results.append(line)
    return results


def test_every_kind_of_file_reads_as_transformers_loads_it(tmp_path):
    paths = write(tmp_path, files.every_kind())
    wrong = [
        (path.name, pixels if isinstance(pixels, str) else pixels.shape)
        for path, pixels in zip(paths, convert(paths), strict=True)
        if not np.array_equal(pixels, load_image(str(path)))
    ]
    assert not wrong


def test_png_rows_may_end_anywhere_in_a_block_or_a_chunk(tmp_path):
    """Rows of 255 bytes, of which 257 fill one of deflate's stored blocks."""
    images = [files.noise(254, height, 1) for height in (256, 257, 258, 514)]
    contents = {len(each): files.saved(Image.fromarray(each[..., 0])) for each in images}
    for image, pixels in zip(images, convert(write(tmp_path, contents)), strict=True):
        assert np.array_equal(pixels, image.repeat(3, 2))


def test_a_png_with_a_wrong_crc_is_refused(tmp_path):
    whole = files.saved(Image.fromarray(files.noise(9, 7)).quantize(4))
    next_types = {"IHDR": b"PLTE", "PLTE": b"IDAT", "IDAT": b"IEND"}
    places = {name: whole.index(following) - 8 for name, following in next_types.items()}
    cases = {name: whole[:at] + bytes(4) + whole[at + 4 :] for name, at in places.items()}
    errors = convert(write(tmp_path, cases))
    assert errors == [f"the PNG file is damaged: {name}: CRC error" for name in cases]


def test_deep_grey_keeps_its_high_bytes_where_pillow_clips_it_to_white(tmp_path):
    samples = files.noise(9, 7, 1, dtype=np.uint16)
    (pixels,) = convert(write(tmp_path, {"a": files.deep_png(samples)}))
    assert np.array_equal(pixels, (samples >> 8).repeat(3, 2))


@pytest.mark.parametrize("kind", FORMATS)
def test_bad_files_are_refused_with_their_cause(tmp_path, kind):
    whole = files.saved(Image.fromarray(files.noise(64, 64)), kind)
    cases = {
        "huge": files.claiming(kind, 50000),
        "cut": whole[: len(whole) * 2 // 3],
        "no": b"<svg>",
    }
    huge, cut, other = convert(write(tmp_path, cases))
    assert huge.startswith("it is 50000 by 50000 pixels")
    assert cut.upper().startswith(f"THE {kind} FILE IS DAMAGED: IT IS CUT SHORT")
    assert other == "it is not a PNG, JPEG, WebP or GIF file"


def test_a_jpeg_of_countless_scans_is_refused(tmp_path):
    whole = files.saved(Image.new("L", (64, 64)), "JPEG", progressive=True)
    last_scan = whole[whole.rindex(b"\xff\xda") : -2]
    (error,) = convert(write(tmp_path, {"a": whole[:-2] + 200 * last_scan + whole[-2:]}))
    assert "over 100 scans" in error


def test_mutated_files_crash_nothing(tmp_path):
    count = int(os.environ.get("SHEAF_MUTANTS", 300))
    paths = write(tmp_path, files.every_kind())
    decoded = sum(map(int, drive("mutate", count, *paths)))
    assert 0.05 < decoded / (count * len(paths)) < 0.95


def gemma_pixels(processor, image):
    made = processor(image, do_rescale=False, return_tensors="np")
    patches, places = made["pixel_values"][0], made["image_position_ids"][0]
    columns, rows = places.max(0) + 1
    grid = patches[: rows * columns].reshape(rows, columns, 16, 16, 3)
    return grid.transpose(0, 2, 1, 3, 4).reshape(16 * rows, 16 * columns, 3)


def qwen_pixels(processor, image):
    made = processor(image, do_rescale=False, do_normalize=False, return_tensors="np")
    _, rows, columns = made["image_grid_thw"][0]
    grid = made["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
    return grid.transpose(0, 2, 5, 1, 3, 6, 4).reshape(16 * rows, 16 * columns, 3)


def folder_with(folder, model_type, processor):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "vision_config": {}}))
    safetensors.numpy.save_file({"a": np.zeros(1, np.float32)}, folder / "model.safetensors")
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5"])
def test_resizing_is_the_processor_s(tmp_path, model_type):
    if model_type == "gemma4":
        processor, pixels_of = transformers.Gemma4ImageProcessor(max_soft_tokens=70), gemma_pixels
    else:
        size = {"shortest_edge": 4 << 10, "longest_edge": 256 << 10}
        processor, pixels_of = (
            transformers.Qwen2VLImageProcessor(size=size, patch_size=16),
            qwen_pixels,
        )
    draw = random.Random(0)
    sizes = [
        (1, 1),
        (2, 3),
        (1920, 1080),
        (480, 336),
        (480, 340),
        (80, 112),
        (4000, 20),
        (21, 4000),
    ]
    sizes += [
        (round(1.5 ** draw.uniform(5, 17)), round(1.5 ** draw.uniform(5, 17))) for _ in range(25)
    ]
    images = [Image.fromarray(files.noise(*size)) for size in sizes]
    paths = write(
        tmp_path, {i: files.saved(each, compress_level=0) for i, each in enumerate(images)}
    )
    resized = convert(paths, "prepare", folder_with(tmp_path, model_type, processor))
    for image, pixels in zip(images, resized, strict=True):
        assert np.array_equal(pixels, pixels_of(processor, image)), image.size


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"resample": 2}, "resample must be 3"),
        ({"do_resize": False}, "do_resize must be true"),
        ({"max_soft_tokens": 100}, "must be 70, 140, 280, 560 or 1120"),
        ({"patch_size": 0}, "patch_size is out of range"),
        ({"do_normalize": True, "image_std": [1, 0, 1]}, "image_std is 0"),
    ],
)
def test_a_processor_that_would_give_other_pixels_is_refused_by_its_key(tmp_path, keys, words):
    folder_with(tmp_path, "gemma4", transformers.Gemma4ImageProcessor())
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": keys}))
    done = subprocess.run([DRIVER, "prepare", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr
