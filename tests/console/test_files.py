"""Inputs from .npy files and pictures."""

import struct

import numpy as np
import pytest
from onnx import TensorProto
from playwright.sync_api import expect

from tests.console.driving import npy

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 4, 3), np.uint8)


def bmp(pixels):
    """The width must be a multiple of 4, which needs no padding."""
    height, width, _ = pixels.shape
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + pixels.size, 54, 40, width, height, 1, 24)
    return header + pixels[::-1, :, ::-1].tobytes()


def test_npy_files_in_any_order_and_width(console, opened, identity):
    opened(identity(["a", "b", "c"]))
    array = np.arange(24).reshape(2, 3, 4) / 7
    for index, saved in enumerate([array.astype("f4"), np.asfortranarray(array, ">f4"), array]):
        expect(console.input("x")).to_be_visible()
        console.drop({f"{index}.npy": npy(saved)})
        expect(console.input("x")).to_contain_text(f"{index}.npy: {saved.dtype.name}[2, 3, 4]")
        console.run()
        np.testing.assert_array_equal(console.array(), array.astype("f4"), strict=True)
    expect(console.input("x")).to_contain_text("converted to float32")
    for content, fault in [
        (npy(array)[:-1], "should have 192 bytes of data, but has 191"),
        (npy(array.astype("c8")), "dtype is c8"),
        (b"text", "neither a .npy file nor an image"),
    ]:
        console.choose_file("x", "x.npy", content)
        expect(console.input("x").get_by_role("alert")).to_contain_text(fault)


@pytest.mark.parametrize(
    ("shape", "dtype", "choices", "expected"),
    [
        (
            ["n", 3, 5, 4],
            TensorProto.FLOAT,
            {},
            ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None],
        ),
        ([1, 5, 4, 3], TensorProto.UINT8, {"Channels": "BGR"}, PIXELS[None, :, :, ::-1]),
        (
            [1, 3, 4],
            TensorProto.FLOAT,
            {"Normalisation": "-1 to 1"},
            PIXELS[None, 1:4] @ [0.299, 0.587, 0.114] / 127.5 - 1,
        ),
    ],
    ids=["imagenet", "bytes-bgr", "gray-cropped"],
)
def test_a_picture_is_laid_out_and_normalised_as_shown(console, opened, identity, shape, dtype, choices, expected):
    opened(identity(shape, dtype))
    console.choose_file("x", "picture.bmp", bmp(PIXELS))
    for label, choice in choices.items():
        console.input("x").get_by_label(label).select_option(choice)
    console.run()
    got = console.array()
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_refused_array_changes_nothing_and_a_large_whole_float_fits_int64(console, opened, identity):
    opened(identity([1], TensorProto.INT64))
    console.choose_file("x", "half.npy", npy(np.array([0.5])))
    expect(console.input("x").get_by_role("alert")).to_contain_text("int64 cannot hold 0.5")
    expect(console.input("x")).not_to_contain_text("converted")
    console.choose_file("x", "large.npy", npy(np.array([1e18])))
    expect(console.values("x")).to_have_value(f"[{10**18}]")


def test_the_choices_stay_for_the_next_picture(console, opened, identity):
    opened(identity([1, 3, 5, 4]))
    console.choose_file("x", "first.bmp", bmp(PIXELS))
    console.input("x").get_by_label("Normalisation").select_option("0 to 255")
    console.choose_file("x", "second.bmp", bmp(PIXELS[::-1]))
    expect(console.input("x")).to_contain_text("second.bmp")
    console.run()
    np.testing.assert_allclose(console.array(), PIXELS[::-1].transpose(2, 0, 1)[None], atol=1e-4)
