"""From the bytes of a JPEG, PNG or WebP to pixels, as transformers' pipelines read them."""

from __future__ import annotations

import io
import warnings
from typing import TYPE_CHECKING

import numpy as np

import torchless
from torchless_service._errors import BodyTooLargeError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64 * 10**6

_FORMATS = ("JPEG", "PNG", "WEBP")
_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} million pixels"


def prepare_decoders() -> None:
    """Imports Pillow at the load, so that the first call does not pay for it."""
    from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin  # noqa: F401

    warnings.filterwarnings("ignore", module=r"PIL\.")  # a caller's damaged EXIF is nothing for the server's log
    warnings.filterwarnings("error", category=Image.DecompressionBombWarning)


def decode_image(content: bytes, mode: str) -> Image:
    """Upright, in the mode `RGB` or `L`, with any alpha dropped. Its size is checked before its pixels are read."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BodyTooLargeError(f"the image is {image.width} by {image.height}, which is {_TOO_LARGE}")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # Pillow scales 16-bit colour down, but would clip 16-bit grey to nearly all white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image if image.mode == mode else image.convert(mode)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BodyTooLargeError(f"the image has {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        advice = "send a file's bytes, as with curl --data-binary @cat.jpg"
        raise torchless.InvalidArgumentError(f"the data is not a JPEG, PNG or WebP image; {advice}") from error
    except (BodyTooLargeError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many kinds, from SyntaxError to struct.error
        raise torchless.InvalidArgumentError(f"the image is damaged: {str(error)[:200]}") from error
