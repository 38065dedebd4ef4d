"""The demo reads digits with no settings."""

import io

import pytest
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import expect

STROKES = {
    0: [[(50, 15), (32, 28), (28, 55), (36, 80), (52, 86), (68, 70), (70, 38), (62, 18), (50, 15)]],
    1: [[(50, 15), (48, 85)]],
    2: [[(28, 30), (42, 16), (60, 16), (68, 32), (56, 54), (28, 82), (74, 82)]],
    3: [[(30, 20), (56, 14), (68, 30), (46, 48), (70, 60), (64, 82), (30, 82)]],
    4: [[(35, 15), (22, 55), (75, 55)], [(62, 25), (58, 88)]],
    5: [[(70, 16), (34, 16), (32, 46), (58, 44), (72, 62), (58, 84), (30, 80)]],
    6: [[(62, 14), (40, 30), (30, 60), (40, 84), (62, 82), (70, 62), (54, 50), (32, 60)]],
    7: [[(25, 20), (72, 18), (42, 85)]],
    8: [[(50, 14), (32, 26), (50, 48), (70, 68), (50, 86), (30, 68), (50, 48), (68, 26), (50, 14)]],
    9: [[(68, 30), (52, 14), (32, 24), (34, 44), (54, 48), (68, 30), (66, 62), (52, 86)]],
}


def printed(digit, ink, paper, size):
    """Off the centre of a wide picture."""
    picture = Image.new("RGBA", (3 * size, 2 * size), paper)
    ImageDraw.Draw(picture).text((size // 3, size // 4), str(digit), ink, ImageFont.load_default(size))
    stream = io.BytesIO()
    picture.save(stream, "png")
    return stream.getvalue()


def assert_reads(console, digit):
    console.run()
    expect(console.output("digit").locator("pre")).to_have_text(f"[{digit}]")


@pytest.mark.parametrize("handle", ["digits", "digits-pte"])
def test_it_starts_on_a_real_digit(console, handle):
    console.open(module=handle)
    expect(console.page.get_by_role("img", name="The input as a picture")).to_be_visible()
    assert_reads(console, 3)


@pytest.mark.parametrize("look", [("black", "white", 40), ("white", "navy", 300), ("red", "#0000", 100)], ids=str)
def test_it_reads_dropped_digits(console, look):
    console.open(module="digits")
    for digit in range(10):
        console.drop({f"{digit}.png": printed(digit, *look)}, on=console.input("pixels"))
        expect(console.input("pixels")).to_contain_text(f"{digit}.png")
        assert_reads(console, digit)


def test_it_reads_drawn_digits(console):
    console.open(module="digits")
    console.choose_file("pixels", "one.png", printed(1, "black", "white", 40))
    console.input("pixels").get_by_label("Normalisation").select_option("0 to 1")  # which is for pictures alone
    for digit, strokes in STROKES.items():
        console.press("Wipe")
        console.draw(strokes)
        assert_reads(console, digit)
