"""Files as people have them become the picture that a viewer would show."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from headrace_workers.errors import BadImage
from headrace_workers.images.decoding import decode
from tests.images.support import picture, saved

PICTURE = picture(0)
GREY = PICTURE.convert("L")


def distance(first, second):
    assert (first.mode, first.size) == ("RGB", second.size)
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (saved(PICTURE), PICTURE),
        (saved(PICTURE, "JPEG", quality=95, progressive=True), PICTURE),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE),
        (saved(PICTURE, "MPO", quality=95, save_all=True, append_images=[picture(1)]), PICTURE),
        (saved(PICTURE, "WEBP", quality=95), PICTURE),
        (saved(GREY, "GIF", save_all=True, append_images=[picture(1)]), GREY),
        (saved(GREY), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    ],
    ids=["PNG", "JPEG", "CMYK", "MPO", "WebP", "animated GIF", "grey", "16-bit grey"],
)
def test_formats_and_modes(data, shown):
    assert distance(decode(data), shown) < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = PICTURE.transpose(Image.Transpose.ROTATE_90)
    assert distance(decode(saved(on_its_side, format, exif=exif, quality=95)), PICTURE) < 3


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_as_pillow_shows_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(PICTURE, exif=exif)
    assert distance(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_is_no_damage(format):
    turned, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    on_its_side = PICTURE.transpose(Image.Transpose.ROTATE_90)
    for stored, exif in (on_its_side, odd), (PICTURE, odd[:10]), (PICTURE, b"Exif\0\0not a TIFF"):
        assert distance(decode(saved(stored, format, exif=exif, quality=95)), PICTURE) < 3


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.new("RGBA", (9, 9))),
        saved(Image.new("LA", (9, 9))),
        saved(Image.new("RGBA", (9, 9)), "WEBP"),
        saved(Image.new("P", (9, 9)), "GIF", transparency=0),
        saved(Image.new("RGB", (9, 9)), transparency=(0, 0, 0)),
    ],
    ids=["RGBA", "grey", "WebP", "GIF", "one colour"],
)
def test_what_is_transparent_is_white(data):
    """Black text on nothing would otherwise be black on black."""
    assert decode(data).getcolors() == [(81, (255, 255, 255))]


def claiming_size(width, height):
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "0 bytes"),
        (b"<html>Not found</html>", "begin b'<html>"),
        (saved(PICTURE, "TIFF"), "PNG, JPEG, WebP or GIF"),
        (saved(PICTURE)[:900], "damaged"),
        (saved(PICTURE, "JPEG")[:900], "damaged"),
        (claiming_size(9000, 9000), "9,000 x 9,000 pixels, over the limit"),
        (claiming_size(60_000, 60_000), "over 67,108,864 pixels"),
        (saved(Image.new("L", (1005, 5))), "at most 200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused(data, words):
    with pytest.raises(BadImage, match=words):
        decode(data)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 400), st.binary(max_size=8))
def test_any_damage_gives_a_picture_or_a_refusal(format, place, noise):
    data = saved(picture(0, 30, 20), format)
    try:
        assert decode(data[:place] + noise + data[place + len(noise) :]).mode == "RGB"
    except BadImage:
        return
