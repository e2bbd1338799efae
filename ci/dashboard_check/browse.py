"""Uses the dashboard as a person would, and checks /metrics with promtool.

usage: browse.py BATCHD SCREENSHOT_FOLDER
"""

import os
import re
import signal
import sys
from pathlib import Path

from browser import checked_metrics, dashboard, documented_metrics, eventually, row, take_screenshots
from node import HOSTILE, KEY, Node, running
from playwright.sync_api import Locator, Page, expect

DRAWN = re.compile(r"L\d")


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
    expect(page.locator(".of-fleet:visible")).to_have_count(0)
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
    named, documented = checked_metrics(node), documented_metrics(of_fleet=False)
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


def main(executable: str, screenshots: str) -> None:
    with running(executable) as node, dashboard(node, Path(screenshots)) as page:
        with node.traffic():
            for check in [check_key, check_live, check_processors, check_stream, check_requests, check_settings]:
                check(page, node)
                print(check.__name__, "passed")
            take_screenshots(page, Path(screenshots))
        check_metrics(page, node)
        check_loss(page, node)


if __name__ == "__main__":
    main(*sys.argv[1:])
