"""Recognises the files that people send to a route that takes tensors, to say what they are and where they go."""

import re

from torchless import InvalidArgumentError

_HEAD_BYTES = 512
_FOR_IMAGES = (
    "this route takes tensors; POST it to /predictions/{handle}, which classifies images if the model has its "
    "preprocessor_config.json beside it"
)
_FOR_MEDIA = "this route takes tensors; POST it to /predictions/{name} for a handler (--plugin) to decode"
_FOR_ARCHIVES = "send one input as a .npy file, or several by name as safetensors"
_FOR_FORMS = (
    "send the JSON, .npy or safetensors as the whole body (curl --data-binary @FILE); an image or a text goes to "
    "/predictions/{handle}, and a program to /v1/modules"
)

# Each has a pattern for the body's first bytes, what it is, and what to do. The first that matches counts.
_KINDS = (
    (rb"\xff\xd8\xff", "a JPEG image", _FOR_IMAGES),
    (rb"\x89PNG\r\n", "a PNG image", _FOR_IMAGES),
    (rb"RIFF....WEBP", "a WebP image", _FOR_IMAGES),
    (rb"GIF8[79]a", "a GIF image", _FOR_MEDIA),
    (rb"RIFF....WAVE", "a WAV file", _FOR_MEDIA),
    (rb"PK\x03\x04.{26}[^\0]*?\.npy", "a .npz archive", _FOR_ARCHIVES),
    (rb"PK\x03\x04", "a zip archive, such as torch.save writes", f"{_FOR_ARCHIVES}; a program goes to /v1/modules"),
    (rb"\x1f\x8b\x08", "compressed with gzip", "add the header Content-Encoding: gzip, or send it uncompressed"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", "send it uncompressed, or with Content-Encoding: gzip"),
    (rb"\s*--[^\r\n]+\r?\n(?i:content-)", "a form upload (multipart/form-data)", _FOR_FORMS),
    (rb"\w+=", "a form (application/x-www-form-urlencoded)", _FOR_FORMS),
)


def refuse_if_recognised(body: bytes) -> None:
    """For a body that is not a call. Raises InvalidArgumentError if it is a file of a well-known kind."""
    for pattern, kind, advice in _KINDS:
        if re.match(pattern, body[:_HEAD_BYTES], re.DOTALL):
            raise InvalidArgumentError(f"the body is {kind}; {advice}")
