"""From a client's file to the RGB picture that a viewer would show."""

import io
import warnings
from contextlib import suppress

from PIL import ExifTags, Image, UnidentifiedImageError

from headrace_workers.errors import BadImage

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200

_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata, and of sizes we refuse
            picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
            _check_size(*picture.size)
            picture.load()  # here, or reading a PNG's EXIF would do it and hide any damage
            turn = _turn_of(picture)
            if turn is not None:
                picture = picture.transpose(turn)
            upright = _in_rgb(picture)
    except UnidentifiedImageError as error:
        raise BadImage(
            f"cannot be read as PNG, JPEG, WebP or GIF: its {len(data):,} bytes begin "
            f"{data[:12]!r}. Send a whole file in one of those formats"
        ) from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"has over {MAX_PIXELS:,} pixels, which is the limit. Shrink it") from error
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImage(f"is damaged ({str(error)[:200]}). Send the whole file again") from error
    return upright


def _check_size(width: int, height: int) -> None:
    """Only the header has been read so far."""
    size = f"is {width:,} x {height:,} pixels"
    if width * height > MAX_PIXELS:
        raise BadImage(f"{size}, over the limit of {MAX_PIXELS:,} in all. Shrink it")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise BadImage(f"{size}, and a side may be at most {MAX_ASPECT} times the other. Crop it")


def _turn_of(picture: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the EXIF data again, which fails on any odd tag."""
    with suppress(Exception):  # a viewer shows a picture whose EXIF cannot be read
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        picture = picture.point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    page, layer = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    page.paste(layer, mask=layer)
    return page
