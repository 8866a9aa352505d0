"""From a client's file to the RGB picture that a viewer would show."""

import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

from headrace_workers.errors import BadImage

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200
LOW_DETAIL = (512, 512)  # as OpenAI has it


def decode(data: bytes, low_detail: bool = False) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata, and of sizes we refuse
            picture = Image.open(io.BytesIO(data), formats=FORMATS)
            _check_size(*picture.size)
            ImageOps.exif_transpose(picture, in_place=True)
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
    if low_detail:
        upright.thumbnail(LOW_DETAIL)
    return upright


def _check_size(width: int, height: int) -> None:
    """Only the header has been read so far."""
    size = f"is {width:,} x {height:,} pixels"
    if width * height > MAX_PIXELS:
        raise BadImage(f"{size}, over the limit of {MAX_PIXELS:,} in all. Shrink it")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise BadImage(f"{size}, and a side may be at most {MAX_ASPECT} times the other. Crop it")


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        picture = picture.point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    page, layer = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    page.paste(layer, mask=layer)
    return page
