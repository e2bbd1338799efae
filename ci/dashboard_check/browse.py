"""Uses the dashboard as a person would, and checks /metrics with promtool.

usage: browse.py BATCHD SCREENSHOT_FOLDER
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from node import HOSTILE, KEY, Node, running
from playwright.sync_api import ConsoleMessage, Locator, Page, expect, sync_playwright

# A browser withholds some functions from a page that is neither local nor HTTPS, as most daemons' are.
HOST = "node.test"
WIDE, NARROW = 1400, 380
PATIENCE_S = 60
DRAWN = re.compile(r"L\d")


def row(page: Page, table: str, text: str) -> Locator:
    return page.locator(f"#{table} tbody tr", has=page.get_by_text(text, exact=True))


def eventually(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def point_at_each_lanes_first_failure(page: Page) -> str:
    tips = ""
    for box in filter(None, map(Locator.bounding_box, page.locator(".lane .failures").all())):
        page.mouse.move(box["x"] + 4, box["y"] + box["height"] - 3)
        tips += page.locator("#tip").inner_text()
    return tips


def check_key(page: Page, node: Node) -> None:
    expect(page.locator("#health")).to_have_text("Locked")
    expect(page.locator("main")).to_be_hidden()
    for key, shown in [("wrong", "#wrong-key"), (KEY, "main")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator(shown)).to_be_visible()
    page.reload()
    expect(page.locator("#health")).to_have_text("Healthy")
    assert KEY not in page.url + page.content() + page.evaluate("JSON.stringify(localStorage) + document.cookie")


def check_live(page: Page, node: Node) -> None:
    succeeded = row(page, "models", "embed").locator("td").nth(10)
    expect(succeeded).not_to_have_text(succeeded.inner_text())
    expect(row(page, "models", "verify")).to_contain_text(re.compile(r"\d ms"))
    for chart in ["throughput", "latency", "queue", "batch-size", "memory"]:
        expect(page.locator(f"#{chart} .line.series-1").first).to_have_attribute("d", DRAWN)
    expect(page.locator(".tile", has_text="Daemon RSS")).to_contain_text(re.compile(r"\d MiB"))
    for device in node.status()["devices"]:
        card = page.locator(".device", has_text=device["name"])
        of_gpu = r"Temperature\d+ °CPower\d+ W" if "uuid" in device else ""
        expect(card).to_contain_text(re.compile(r"of [\d.]+ GiBUtilisation\d+%" + of_gpu))


def check_processors(page: Page, node: Node) -> None:
    node.fail("verify", "crash", {"exit": 3})
    eventually(lambda: all("pid" in processor for processor in node.status()["processors"]))
    processors = node.status()["processors"]
    assert sum(processor["restarts"] for processor in processors) > 0
    for processor in processors:
        cells = page.locator("#processor-table tbody tr", has_text=str(processor["pid"])).locator("td")
        memory = re.compile(r"\d [MG]iB")
        expect(cells).to_have_text(
            [processor["name"], re.compile("idle|busy"), "yes", processor["device"], ", ".join(processor["models"])]
            + [str(processor["pid"]), re.compile(r"\d%"), memory, memory]
            + ["–" if processor["device"] == "cpu" else memory, str(processor["restarts"])]
        )


def check_stream(page: Page, node: Node) -> None:
    node.fail(HOSTILE, HOSTILE, {"refuse": HOSTILE})
    expect(page.locator(".lane-name")).to_have_text([processor["name"] for processor in node.status()["processors"]])
    # Only cuda:0 has the label that the reranker requires.
    for model, lanes in [("embed", "cuda:"), ("rerank", "cuda:0"), ("verify", "verify")]:
        colour = (row(page, "models", model).locator(".swatch").get_attribute("class") or "").split()[-1]
        expect(page.locator(".lane", has_text=lanes).locator(f".batches.{colour}")).not_to_have_count(0)
        expect(page.locator(".lane", has_not_text=lanes).locator(f".batches.{colour}")).to_have_count(0)
    page.locator("#timeline").scroll_into_view_if_needed()
    # An update may move the bar from under the pointer.
    eventually(lambda: "exit status: 3" in point_at_each_lanes_first_failure(page))


def check_requests(page: Page, node: Node) -> None:
    rows, by_id = page.locator("#request-table tbody tr"), page.get_by_label("Filter by ID")
    page.get_by_label("Filter by state").select_option("failed")
    expect(rows.locator(".copy")).to_have_text([HOSTILE, "crash"])
    by_id.fill(HOSTILE[5:])
    expect(rows.locator(".copy")).to_have_text([HOSTILE])
    expect(rows.locator(".clipped").first).to_have_text(HOSTILE)
    expect(rows.locator(".message")).to_contain_text(HOSTILE[:29])
    expect(page.locator("main img")).to_have_count(0)

    rows.locator(".copy").click()
    by_id.fill("")
    by_id.press("Control+V")
    expect(by_id).to_have_value(HOSTILE)

    node.call("/v1/infer", {"model": "rerank", "id": "labelled", "input": [["a", "b"]]})
    page.get_by_label("Filter by state").select_option("succeeded")
    by_id.fill("labelled")
    expect(rows).to_have_text(re.compile(r"reranksucceededcuda:0[\d.]+ m?s[\d.]+ [MG]iB[\d.]+ [MG]iBlarge$"))

    page.get_by_label("Filter by state").select_option("")
    by_id.fill("")
    expect(rows).to_have_count(30)
    rows.first.hover()
    held = rows.first.inner_text()
    check_live(page, node)
    assert rows.first.inner_text() == held
    page.mouse.move(0, 0)
    expect(rows.first).not_to_have_text(held, use_inner_text=True)


def check_settings(page: Page, node: Node) -> None:
    expect(page.locator("#config")).to_contain_text('TOKEN = "(hidden)"')
    assert "private" not in page.content()
    for window in ["15", "1"]:
        page.get_by_label("Time window").select_option(f"{window}m")
        for chart in ["timeline", "memory", "throughput"]:
            expect(page.locator(f"#{chart}")).to_contain_text(f"−{window} min")


def check_metrics(page: Page, node: Node) -> None:
    metrics = node.call("/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
    named = set(re.findall(r"^# TYPE batchd_(\w+)", metrics.decode(), re.MULTILINE))
    documented = set(re.findall(r"`batchd_(\w+)`", Path("docs/metrics.md").read_text()))
    assert named == documented, named ^ documented


def check_loss(page: Page, node: Node) -> None:
    pid, health = node.status()["daemon"]["pid"], page.locator("#health")
    os.kill(pid, signal.SIGSTOP)
    try:
        expect(health).to_have_text("Disconnected")
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(health).to_have_text("Healthy")
    expect(page.locator("#lost")).to_be_hidden()
    os.kill(pid, signal.SIGTERM)
    expect(page.locator("#lost")).to_contain_text("The daemon does not answer")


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


def main(executable: str, screenshots: str) -> None:
    expect.set_options(timeout=1000 * PATIENCE_S)
    with running(executable) as node, sync_playwright() as playwright:
        flags = [f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        origin, faults = node.url.replace("127.0.0.1", HOST), list[str]()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: None if request.url.startswith(origin) else faults.append(request.url))
        page.on("console", lambda line: faults.append(line.text) if is_fault(line) else None)
        page.goto(f"{origin}/ui")
        try:
            with node.traffic():
                for check in [check_key, check_live, check_processors, check_stream, check_requests, check_settings]:
                    check(page, node)
                    print(check.__name__, "passed")
                take_screenshots(page, Path(screenshots))
            check_metrics(page, node)
            check_loss(page, node)
        finally:
            page.screenshot(path=Path(screenshots, "last.png"))
            assert not faults, faults


if __name__ == "__main__":
    main(*sys.argv[1:])
