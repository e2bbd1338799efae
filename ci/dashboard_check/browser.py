"""What the scenes share: Chromium on a node's dashboard, screenshots, and the check of /metrics."""

import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from node import Node
from playwright.sync_api import ConsoleMessage, Locator, Page, expect, sync_playwright

# A browser withholds some functions from a page that is neither local nor HTTPS, as most daemons' are.
HOST = "node.test"
WIDE, NARROW = 1400, 380
PATIENCE_S = 60


def row(page: Page, table: str, text: str) -> Locator:
    return page.locator(f"#{table} tbody tr", has=page.get_by_text(text, exact=True))


def eventually(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def checked_metrics(node: Node) -> set[str]:
    """Their names, once promtool has passed their form."""
    metrics = node.call("/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
    return set(re.findall(r"^# TYPE batchd_(\w+)", metrics.decode(), re.MULTILINE))


def documented_metrics(*, of_fleet: bool) -> set[str]:
    names = re.findall(r"`batchd_(\w+)`", Path("docs/metrics.md").read_text())
    return {name for name in names if name.startswith("fleet_") == of_fleet}


def take_screenshots(page: Page, folder: Path) -> None:
    backgrounds = set()
    for name, width in [("light", WIDE), ("narrow", NARROW), ("dark", WIDE)]:
        page.emulate_media(color_scheme="dark" if name == "dark" else "light")
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=folder / f"{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, f"the {name} page scrolls sideways"
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def is_fault(line: ConsoleMessage) -> bool:
    """A refused key and a lost daemon are part of the check."""
    return line.type == "error" and not re.search("401|net::ERR", line.text)


@contextmanager
def dashboard(node: Node, screenshots: Path) -> Iterator[Page]:
    """It fails if the page has an error, or asks anything of another host."""
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        flags = [f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        origin, faults = node.url.replace("127.0.0.1", HOST), list[str]()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: None if request.url.startswith(origin) else faults.append(request.url))
        page.on("console", lambda line: faults.append(line.text) if is_fault(line) else None)
        page.goto(f"{origin}/ui")
        try:
            yield page
        finally:
            page.screenshot(path=screenshots / "last.png")
            assert not faults, faults
