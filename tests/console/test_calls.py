"""Filling the form, and reading the outputs."""

import ml_dtypes
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.programs import FIXTURES, assert_same, calls


def test_typed_values_give_pytorchs_answer_with_the_keyboard_alone(console, opened):
    opened("mlp-pt2")
    _, (x,), outputs = calls("mlp-pt2")[2]
    expect(console.input("x")).to_be_visible()
    for _ in range(30):
        console.page.keyboard.press("Tab")
        if console.page.locator("textarea:focus").count():
            break
    console.page.keyboard.press("ControlOrMeta+a")
    console.page.keyboard.insert_text(str(x.tolist()))
    console.page.keyboard.press("Control+Enter")
    assert_same([console.array()], outputs)
    expect(console.input("x").get_by_label("Shape")).to_have_value("8, 3")
    expect(console.card("Signature")).to_contain_text("float32[≤8, 3]")
    expect(console.card("Operators").get_by_role("listitem").first).to_have_text("aten::linear3")


def test_every_dtype_is_exact(console, opened):
    opened("dtypes-pt2")
    for text in console.input("tensors_0").or_(console.input("tensors_5")).get_by_label("Values").all():
        text.fill(text.input_value() + " ")  # so that it is read back from its text
    console.run()
    ((_, _, outputs),) = calls("dtypes-pt2")
    expect(console.output("output_5")).to_contain_text("[9223372036854775807, 1, -9223372036854775808]")
    expect(console.output("output_7")).to_contain_text("[NaN, -Infinity, 0.1]")
    expect(console.output("output_11")).to_contain_text("no elements")
    for index in (0, 5, 6, 7, 10, 11):
        got, want = console.array(f"output_{index}"), outputs[index]
        assert_same([got.view(want.dtype) if want.dtype == ml_dtypes.bfloat16 else got], [want])


def test_typed_values_are_rounded_or_refused_as_their_dtype_demands(console, opened):
    opened("dtypes-pt2")
    ties = [1.00390625, 1.01171875, -3.3e38]
    console.type("tensors_7", str(ties))
    console.type("tensors_5", "[9007199254740993, -1e18, 1.234567890123456789e18]")
    console.run()
    assert console.array("output_7").tobytes() == np.array(ties[::-1], ml_dtypes.bfloat16).tobytes()
    assert console.array("output_5").tolist() == [1234567890123456789, -(10**18), 2**53 + 1]
    for name, text, fault in [
        ("tensors_9", "[1, null, 3]", "null is not a number"),
        ("tensors_8", "[[1], [2, 3]]", "the lists differ in length"),
        ("tensors_6", "[1, 2, 70000]", "float16 cannot hold 70000"),
        ("tensors_5", "[9223372036854775808, 0, 0]", "int64 cannot hold 9223372036854775808"),
        ("tensors_4", "[1.5, 2, 3]", "int32 cannot hold 1.5"),
        ("tensors_1", "[300, 2, 3]", "uint8 cannot hold 300"),
    ]:
        console.type(name, text)
        console.page.keyboard.press("Control+Enter")
        expect(console.card("Outputs").get_by_role("alert")).to_contain_text(f"({name}): {fault}")


def test_a_huge_output_is_summarised_and_plotted(console, opened):
    opened("sizes-pt2")
    console.type("n", "3000000")
    console.run()
    output = console.output("output_0")
    expect(output.locator(".facts dd")).to_have_text(["3", "3000002", "1.500e+6", "8.660e+5"])
    expect(output.get_by_role("listitem").first).to_have_text("[2999999]3000002")
    expect(output.get_by_role("img", name="Values by index")).to_be_visible()
    expect(console.output("output_1")).to_contain_text("Int9000000")
    console.press("Values", output)
    expect(output).to_contain_text("The first 1,024 of 3,000,000")


def test_top_values_follow_the_row_and_pass_over_nan(console, opened, identity):
    opened(identity([2, 4]))
    console.type("x", "[[1, NaN, 7, -2], [Infinity, 3, -5, 4]]")
    console.run()
    output = console.output("output_0")
    expect(output.locator(".facts div")).to_have_text(["min-5", "max7", "mean1.3333", "std3.9441", "NaN1", "infinite1"])
    expect(output.get_by_role("listitem")).to_have_text(["[0, 2]7", "[0, 0]1", "[0, 3]-2"])
    output.get_by_label("Row").fill("1")
    expect(output.get_by_role("listitem")).to_have_text(["[1, 0]Infinity", "[1, 3]4", "[1, 1]3", "[1, 2]-5"])
    for view in ("Heat map", "Histogram"):
        console.press(view, output)
        expect(output.get_by_role("img", name=view)).to_be_visible()


def test_the_servers_refusal_is_shown(console):
    console.open(module="digits")
    console.input("pixels").get_by_label("Shape").fill("1, 8, 9")
    console.page.keyboard.press("Control+Enter")
    expect(console.card("Outputs").get_by_role("alert")).to_contain_text("got float32[1, 8, 9]")


def test_mobile_methods_have_defaults_optional_inputs_and_outputs_that_vary(console, opened):
    opened((FIXTURES / "mobile/methods.ptl").read_bytes())
    console.type("x", "[1, 2]")
    console.run()
    expect(console.output("output_0").locator("pre")).to_have_text("[2, 4]")
    console.type("gain", "0.5")
    console.input("shift").get_by_label("None").uncheck()
    console.type("shift", "[1, 2]")
    console.run()
    expect(console.output("output_0").locator("pre")).to_have_text("[1.5, 3]")
    for method, shown in [("name", ["methods"]), ("halves", ["[1]"])]:
        console.page.get_by_role("link", name=method, exact=True).click()
        expect(console.card("Outputs")).to_contain_text("No outputs yet")
        console.run()
        expect(console.card("Outputs").locator("pre")).to_have_text(shown)
    console.page.get_by_role("link", name="total").click()
    expect(console.page.get_by_role("main")).to_contain_text("its argument numbers is a List[int]")


@pytest.mark.parametrize("place", [{}, {"module": "digits"}], ids=["overview", "module"])
def test_nothing_overflows_a_phones_screen(console, place):
    console.page.set_viewport_size({"width": 360, "height": 700})
    console.open(**place)
    if place:
        console.run()
    expect(console.card("Traffic")).to_be_visible()
    assert console.page.evaluate("document.documentElement.scrollWidth") == 360
    assert console.page.locator(".scrolls").evaluate_all(
        "all => all.every((each) => each.scrollWidth <= each.clientWidth)"
    )
