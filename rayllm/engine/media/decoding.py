"""Reads pictures as people have them, into upright RGB. pillow is imported late, since text needs none of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from rayllm.engine.rounding import ceil_div
from rayllm.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64 << 20
MAX_ASPECT_RATIO = 200  # a thinner picture is widened, since some processors refuse it and others would swell it
MIN_SIDE = 4  # or a processor could take a side for the colour channels
MAX_PNG_CHUNKS = 1 << 14  # 128 MB as libpng writes them; a file of empty chunks must not take seconds
ORIENTATION = 0x0112
TRANSPOSES = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TRANSPOSES |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def read_size(data: bytes) -> tuple[int, int]:
    """The width and the height that `decode` gives, from the file's header alone."""
    with opened(data) as image:
        return fitted(*(image.size[::-1] if orientation_of(image) > 4 else image.size))


def decode(data: bytes) -> "Image":
    with opened(data) as image:
        rgb = upright_rgb(image)
        return rgb.resize(fitted(*rgb.size))


def encode(image: "Image") -> bytes:
    """For a picture that a Python caller holds. BMP loses nothing, and is only a copy."""
    check_pixels(image)
    with BytesIO() as file, decoding_errors():
        image.load()  # which turns a TIFF upright, and takes its orientation away
        upright_rgb(image).save(file, "BMP")
        return file.getvalue()


@contextmanager
def opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image

    with decoding_errors(), Image.open(BytesIO(data), formats=FORMATS) as image:
        check_pixels(image)
        if image.format == "PNG" and "exif" not in image.info and (exif := png_exif(data)):
            image.info["exif"] = exif
        yield image


def png_exif(data: bytes) -> bytes | None:
    """The chunk may follow the pixels, where pillow finds it only by decoding them."""
    start = len(b"\x89PNG\r\n\x1a\n")
    for _ in range(MAX_PNG_CHUNKS):
        length, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if kind in (b"eXIf", b"IEND", b""):
            return data[start + 8 : start + 8 + length] if kind == b"eXIf" else None
        start += 12 + length  # with its length, its kind and its checksum
    return None


@contextmanager
def decoding_errors() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"An image is none of these formats: {', '.join(FORMATS)}.", "image") from None
    except Image.DecompressionBombError:
        raise RequestError(f"An image is over the limit of {MAX_PIXELS} pixels.", "image") from None
    except Exception as error:  # each of pillow's readers has errors of its own
        raise RequestError(f"An image is truncated or damaged: {error!s:.200}", "image") from None


def check_pixels(image: "Image") -> None:
    if not min(image.size) or np.prod(fitted(*image.size), dtype=float) > MAX_PIXELS:
        raise RequestError(
            f"An image of {image.width} x {image.height} is empty, or over the limit of {MAX_PIXELS} pixels.", "image"
        )


def fitted(width: int, height: int) -> tuple[int, int]:
    least = max(ceil_div(max(width, height), MAX_ASPECT_RATIO), MIN_SIDE)
    return max(width, least), max(height, least)


def orientation_of(image: "Image") -> int:
    from PIL import Image

    try:
        value = Image.Image.getexif(image).get(ORIENTATION)  # PNG's own method would decode the pixels first
    except Exception:  # damaged metadata spoils no picture
        return 1
    return value if value in TRANSPOSES else 1


def upright_rgb(image: "Image") -> "Image":
    """An animation gives its first frame, and what is transparent becomes white."""
    from PIL import Image

    orientation = orientation_of(image)
    if image.mode.startswith("I"):
        image = in_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image.transpose(Image.Transpose[TRANSPOSES[orientation]]) if orientation > 1 else image


def in_8_bits(image: "Image") -> "Image":
    """pillow would clip 16 bits to 8, and not scale them."""
    from PIL import Image

    levels = np.asarray(image)
    is_narrow = image.mode == "I" and not image.format and levels.max() <= 255  # an array's depth is not stated
    grey = (levels if is_narrow else levels >> 8).clip(0, 255).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)
