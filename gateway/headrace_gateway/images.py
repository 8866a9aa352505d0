"""From the URLs in a request to its job's images. A gateway never looks inside one."""

import binascii
import re
from collections.abc import Sequence

from headrace_gateway import limits
from headrace_gateway.errors import ApiError
from headrace_gateway.schema.chat import ImageUrl
from headrace_queue.jobs import Image

SEND_AS_DATA = 'Send it as a data URL: "data:image/png;base64," and then the file in base64'

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


def read_images(given: Sequence[ImageUrl], field: str) -> list[Image]:
    """Those on the web have no data until they are fetched."""
    if len(given) > limits.IMAGES:
        message = f"There are {len(given):,} images in {field}, over the limit of {limits.IMAGES}."
        raise ApiError(400, f"{message} Send fewer.", field, "too_large")
    return [_read(image, number, field) for number, image in enumerate(given, 1)]


def url_error(number: int, field: str, finding: str) -> ApiError:
    """Images are counted from 1, through the whole conversation."""
    return ApiError(400, f"Image {number} in {field} {finding}.", field, "invalid_image_url")


def _read(image: ImageUrl, number: int, field: str) -> Image:
    url, low_detail = image.url, image.detail == "low"
    if _WEB_URL.match(url):
        if len(url) > limits.URL_CHARACTERS:
            finding = f"has a URL of over {limits.URL_CHARACTERS:,} characters. {SEND_AS_DATA}"
            raise url_error(number, field, finding)
        return Image(url=url, low_detail=low_detail)

    heading = _DATA_URL.match(url)
    if not heading:
        finding = (
            f"begins {url[:40]!r}, which is neither a data URL in base64 nor an http(s) URL. "
            f"Local files are never read. {SEND_AS_DATA}"
        )
        raise url_error(number, field, finding)
    encoded = url[heading.end() :].encode().translate(None, b"\r\n")  # some encoders wrap lines
    try:
        return Image(binascii.a2b_base64(encoded, strict_mode=True), low_detail=low_detail)
    except binascii.Error as error:
        finding = f"is not valid base64 ({error}). Encode the whole file again"
        raise url_error(number, field, finding) from error
