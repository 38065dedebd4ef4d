"""Takes docs/console.png: the demo reading a drawn digit, after a minute of real calls.

    python -m scripts.take_screenshot

The page uses the fonts Inter and JetBrains Mono if they are installed.
"""

import math
import time

from tests.console.driving import Console, chromium
from tests.programs import ROOT
from tests.service.process import ready

FIVE = [(70, 16), (34, 16), (32, 46), (46, 42), (58, 44), (68, 52), (72, 64), (68, 77), (56, 85), (42, 85), (30, 79)]
TRAFFIC_S = 62


def main() -> None:
    with ready("--demo") as (_, client), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=1.5)
        console = Console(page, str(client.base_url.join("/")))
        console.open(module="digits")
        console.draw([FIVE])

        body, started = client.get("/v1/modules/digits/methods/forward/example_inputs").content, time.monotonic()
        while (elapsed := time.monotonic() - started) < TRAFFIC_S:
            client.post("/v1/modules/digits/forward", content=body).raise_for_status()
            time.sleep(0.005 * (2 + math.sin(elapsed / 5)))
            if elapsed > TRAFFIC_S - 1 and not console.output("digit").count():
                console.run()
        page.screenshot(path=ROOT / "docs/console.png")


if __name__ == "__main__":
    main()
