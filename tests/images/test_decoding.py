"""Pictures as people have them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from rayllm import RequestError
from rayllm.engine.inputs import images
from rayllm.engine.media.decoding import decode, encode, read_size
from tests.images.models import as_file, as_url, noise

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def flat(mode, colour):
    return Image.new(mode, (12, 8), colour)


def png_header(width, height):
    """A file that claims this size."""
    data, header = as_file(flat("L", 0)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (flat("CMYK", (0, 255, 255, 0)), "JPEG", {}, RED),
        (flat("L", 128), "JPEG", {"progressive": True}, GREY),
        (flat("RGBA", (255, 0, 0, 0)), "PNG", {}, WHITE),
        (flat("LA", (0, 127)), "PNG", {}, GREY),
        (flat("I;16", 0x8000), "PNG", {}, GREY),
        (flat("I;16", 0x8000), "PNG", {"transparency": 0x8000}, WHITE),
        (flat("I;16", 0x8000), "PNG", {"transparency": 0x8001}, GREY),
        (flat("1", 1), "PNG", {}, WHITE),
        (flat("RGB", RED).quantize(), "PNG", {}, RED),
        (flat("RGB", RED).quantize(), "GIF", {"transparency": 0}, WHITE),
        (flat("RGB", RED), "GIF", {"save_all": True, "append_images": [flat("RGB", GREY)]}, RED),
        (flat("RGBA", (0, 0, 0, 127)), "WEBP", {"lossless": True}, GREY),
        (flat("RGB", RED), "MPO", {"save_all": True, "append_images": [flat("RGB", GREY)]}, RED),
        (flat("RGB", RED), "JPEG", {"exif": b"Exif\0\0damaged"}, RED),
    ],
)
def test_a_picture_keeps_its_colour(image, format, options, colour):
    data = as_file(image, format, **options)
    for file in data, encode(Image.open(io.BytesIO(data))):
        assert read_size(file) == (12, 8)
        assert abs(np.asarray(decode(file), int) - colour).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = as_file(noise(12, 8), format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert read_size(data) == expected.size and decode(data).tobytes() == expected.tobytes()


def test_a_png_whose_exif_follows_its_pixels_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = as_file(noise(12, 8), "PNG", exif=exif)
    first, pixels, end = (data.index(kind) - 4 for kind in (b"eXIf", b"IDAT", b"IEND"))
    data = data[:first] + data[pixels:end] + data[first:pixels] + data[end:]
    assert read_size(data) == (8, 12) and decode(data).tobytes() == noise(12, 8).rotate(-90, expand=True).tobytes()


def test_a_tiff_that_python_has_opened_is_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    scan = Image.open(io.BytesIO(as_file(noise(12, 8), "TIFF", exif=exif)))
    assert decode(encode(scan)).tobytes() == noise(12, 8).rotate(-90, expand=True).tobytes()


@pytest.mark.parametrize("level", [128, 0x8000])
def test_an_array_of_wide_integers_keeps_its_grey(level):
    assert decode(encode(Image.fromarray(np.full((8, 12), level, np.int32)))).getpixel((0, 0)) == GREY


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "none of these formats"),
        (as_file(noise(4, 4), "TIFF"), "none of these formats"),
        (png_header(9000, 9000), "over the limit"),
        (png_header(1, 2_000_000), "over the limit"),
        (png_header(60000, 60000), "over the limit"),
    ],
)
def test_a_header_is_enough_to_refuse(data, message):
    with pytest.raises(RequestError, match=message):
        read_size(data)


def test_base64_is_read_in_pieces_of_any_size(monkeypatch):
    monkeypatch.setattr(images, "DECODED_AT_ONCE", 7)
    for length in range(1, 30):
        data = bytes(range(length))
        url = as_url(data)
        assert {images.read_source(one) for one in (url, url.rstrip("="), f"{url[:25]}\r\n{url[25:]}\n")} == {data}
    with pytest.raises(RequestError, match="not valid base64"):
        images.read_source("data:image/png;base64,ab!d")
