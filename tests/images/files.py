"""Image files of every kind that people save, made with Pillow or from the format's rules."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, PngImagePlugin


def noise(width, height, channels=3, seed=0, dtype=np.uint8):
    shape = (height, width, channels)
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def saved(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of(width, height, depth, colour_type, rows, interlaced=False, after=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return (
        b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + pixels + after + png_chunk(b"IEND", b"")
    )


def deep_png(samples):
    height, width, channels = samples.shape
    rows = [row.astype(">u2").tobytes() for row in samples]
    return png_of(width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows)


def interlaced_png(pixels):
    passes = [
        (0, 8, 0, 8),
        (0, 8, 4, 8),
        (4, 8, 0, 4),
        (0, 4, 2, 4),
        (2, 4, 0, 2),
        (0, 2, 1, 2),
        (1, 2, 0, 1),
    ]
    rows = [row.tobytes() for y, down, x, along in passes for row in pixels[y::down, x::along]]
    return png_of(pixels.shape[1], pixels.shape[0], 8, 2, rows, interlaced=True)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def on_screen(gif, width, height):
    return gif[:6] + struct.pack("<HH", width, height) + gif[10:]


def every_kind():
    """By name."""
    pixels = noise(37, 23)
    colour, clear = Image.fromarray(pixels), Image.fromarray(noise(37, 23, 4))
    frames = {"save_all": True, "append_images": [colour.rotate(180)]}
    xmp = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>8</tiff:Orientation>")
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 100000))
    late_exif = png_chunk(b"eXIf", exif_of(6).tobytes()[6:])
    kinds = {
        "palette.png": saved(colour.quantize(200)),
        "4-bit palette.png": saved(colour.quantize(11), bits=4),
        "clear palette.png": saved(colour.quantize(16), transparency=3),
        "clear colour.png": saved(colour, transparency=tuple(map(int, pixels[0, 0]))),
        "2-bit grey.png": png_of(12, 2, 2, 0, [b"\x1b\xe4\x72", b"\xff\x00\x9c"]),
        "spare row.png": png_of(2, 1, 8, 0, [b"ab", b"cd"]),
        "many spare rows.png": png_of(2, 1, 8, 0, [b"ab"] * 9),
        "alpha.png": saved(clear),
        "grey alpha.png": saved(clear.convert("LA")),
        "interlaced.png": interlaced_png(pixels),
        "gamma.png": saved(colour, pnginfo=gamma),
        "animated.png": saved(colour, **frames),
        "late exif.png": png_of(37, 23, 8, 2, [row.tobytes() for row in pixels], after=late_exif),
        "xmp.png": saved(colour, pnginfo=text),
        "grey.jpg": saved(colour.convert("L"), "JPEG"),
        "cmyk.jpg": saved(Image.frombytes("CMYK", clear.size, clear.tobytes()), "JPEG"),
        "progressive.jpg": saved(colour, "JPEG", progressive=True),
        "rgb.jpg": saved(colour, "JPEG", keep_rgb=True),
        "restarts.jpg": saved(colour, "JPEG", restart_marker_blocks=1),
        "trailer.jpg": saved(colour, "JPEG") + b"a phone's video",
        "xmp.jpg": saved(colour, "JPEG", xmp=xmp.encode()),
        "lossy.webp": saved(colour, "WEBP"),
        "lossless.webp": saved(colour, "WEBP", lossless=True),
        "alpha.webp": saved(clear, "WEBP"),
        "animated.webp": saved(colour, "WEBP", **frames),
        "plain.gif": saved(colour, "GIF", interlace=False),
        "interlaced.gif": saved(colour, "GIF", interlace=True),
        "grey.gif": saved(colour.convert("L"), "GIF"),
        "animated.gif": saved(colour, "GIF", loop=0, comment="hello", **frames),
        "wide screen.gif": on_screen(saved(colour.quantize(16), "GIF", transparency=3), 50, 30),
        "narrow screen.gif": on_screen(saved(colour, "GIF"), 10, 10),
    }
    kinds |= {f"mode {mode}.png": saved(colour.convert(mode)) for mode in ("1", "L", "RGB")}
    kinds |= {f"16 bits {n}.png": deep_png(noise(9, 7, n, dtype=np.uint16)) for n in (2, 3, 4)}
    kinds |= {f"chroma {n}.jpg": saved(colour, "JPEG", subsampling=n) for n in range(3)}
    kinds |= {f"turn {n}.jpg": saved(colour, "JPEG", exif=exif_of(n)) for n in range(10)}
    kinds |= {f"turn.{kind}": saved(colour, kind, exif=exif_of(7)) for kind in ("png", "webp")}
    return kinds


def claiming(kind, side):
    """A small file whose header says that it is `side` pixels each way."""
    data = saved(Image.new("RGB", (16, 16)), kind)
    if kind == "PNG":
        return png_of(side, side, 8, 2, [])
    if kind == "GIF":
        return on_screen(data, side, side)
    if kind == "JPEG":
        at = data.index(b"\xff\xc0") + 5
        return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]
    frames = [Image.new("RGB", (16, 16), "red")]
    data = saved(Image.new("RGB", (16, 16)), kind, save_all=True, append_images=frames)
    return data[:24] + 2 * (side - 1).to_bytes(3, "little") + data[30:]
