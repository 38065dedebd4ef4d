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


def test_the_demo_reads_a_large_dark_digit_on_white(console):
    rows = ["..#####.", ".....##.", ".....#..", "..#####.", "....#...", "...##...", "...#....", "...#...."]
    seven = np.array([[255 * (pixel == ".") for pixel in row] for row in rows], np.uint8)
    console.open(module="digits")
    console.choose_file("pixels", "seven.bmp", bmp(np.kron(seven[..., None], np.ones((20, 20, 3), np.uint8))))
    console.input("pixels").get_by_label("Normalisation").select_option("Custom")
    console.input("pixels").get_by_label("Black").fill("16")
    console.input("pixels").get_by_label("White").fill("0")
    console.run()
    expect(console.output("digit").locator("pre")).to_have_text("[7]")
