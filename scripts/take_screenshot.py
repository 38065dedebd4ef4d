"""Takes docs/console.png: the demo reading a drawn digit, after a minute of real calls.

    python -m scripts.take_screenshot

The page uses the fonts Inter and JetBrains Mono if they are installed.
"""

import math
import time

from tests.console.driving import Console, chromium
from tests.programs import ROOT
from tests.service.process import ready

THREE = """<svg width="240" height="240" viewBox="0 0 80 80" fill="none" stroke="black" stroke-width="13">
<path d="M22 12 C60 -2 62 32 36 36 C70 40 66 82 20 70" stroke-linecap="round" stroke-linejoin="round"/></svg>"""
TRAFFIC_S = 62


def main() -> None:
    with ready("--demo") as (_, client), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 780}, device_scale_factor=1.5)
        page.set_content(THREE)
        picture = page.locator("svg").screenshot()

        console = Console(page, str(client.base_url.join("/")))
        console.open(module="digits")
        console.choose_file("pixels", "three.png", picture)
        console.input("pixels").get_by_label("Normalisation").select_option("Custom")
        console.input("pixels").get_by_label("Black").fill("16")
        console.input("pixels").get_by_label("White").fill("0")

        body, started = client.get("/v1/modules/digits/methods/forward/example_inputs").content, time.monotonic()
        while (elapsed := time.monotonic() - started) < TRAFFIC_S:
            client.post("/v1/modules/digits/forward", content=body).raise_for_status()
            time.sleep(0.005 * (2 + math.sin(elapsed / 5)))
            if elapsed > TRAFFIC_S - 1 and not console.output("digit").count():
                console.run()
        page.screenshot(path=ROOT / "docs/console.png")


if __name__ == "__main__":
    main()
