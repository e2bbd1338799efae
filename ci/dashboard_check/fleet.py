"""Uses the dashboards of a fleet on loopback, and checks its /metrics. It needs no GPU.

usage: fleet.py BATCHD SCREENSHOT_FOLDER
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from browser import checked_metrics, dashboard, documented_metrics, eventually, row, take_screenshots
from daemon import serving
from node import FIXTURES, HOSTILE, KEY, Node
from playwright.sync_api import Page, expect

CONFIG = f"""
api_key = "{KEY}"
models.embed = {{ source = "{FIXTURES}/tiny", devices = ["cpu"] }}
models.{json.dumps(HOSTILE)} = {{ python = "{FIXTURES}/scripted.py:run", devices = ["cpu"] }}
"""
MEMORY = re.compile(r"\d [MG]iB")


@contextmanager
def broker(folder: Path) -> Iterator[tuple[int, int]]:
    """Yields its PID and its port."""
    command = ["nats-server", "-js", "-a", "127.0.0.1", "-p", "-1", "-sd", str(folder), "--ports_file_dir", str(folder)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            ports = folder / f"nats-server_{server.pid}.ports"
            eventually(lambda: ports.exists() and ports.read_text().endswith("}"))
            yield server.pid, int(json.loads(ports.read_text())["nats"][0].rsplit(":", 1)[1])
        finally:
            server.kill()


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def announcing(port: int, statuses: dict[str, Any]) -> Iterator[None]:
    """Stands in for nodes with these statuses."""
    stop = threading.Event()

    def announce() -> None:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b'CONNECT {"verbose":false}\r\n')
            while not stop.wait(0.5):
                for number, (name, status) in enumerate(statuses.items()):
                    beat = json.dumps({"id": number, "is_on_time": True, "name": name, "status": status, "offers": {}})
                    connection.sendall(f"PONG\r\nPUB batchd.nodes {len(beat)}\r\n{beat}\r\n".encode())

    thread = threading.Thread(target=announce)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def signed_in(node: Node, screenshots: Path) -> Iterator[Page]:
    with dashboard(node, screenshots) as page:
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        yield page


def expect_nodes(page: Page, names: list[str]) -> None:
    expect(page.locator("#node-table tbody td:first-child")).to_have_text(names)


def check_every_node(page: Page, workers: dict[str, Node]) -> None:
    expect(page.locator("#node-table tr", has_text="gate")).to_contain_text("healthygateway")
    expect(row(page, "queue-table", HOSTILE).locator("td")).to_have_text([HOSTILE, "2", "0", "0 s", "0 s"])
    for name, worker in workers.items():
        for processor in worker.status()["processors"]:
            pid = str(processor["pid"])
            expect(row(page, "processor-table", pid).locator("td")).to_have_text(
                [name, processor["name"], "idle", "yes", "cpu", ", ".join(processor["models"]), pid]
                + [re.compile(r"\d%"), MEMORY, MEMORY, "–", "0"]
            )
    expect(page.locator("main img")).to_have_count(0)


def check_crowd(page: Page, port: int, worker: Node, screenshots: Path) -> None:
    """Thirty nodes, of which some are of other versions."""
    usual = worker.status() | {"fleet": None}
    on_gpu = {**usual["processors"][0], "name": "cuda:0", "device": "cuda:0", "gpu_memory_bytes": 3 << 30}
    unprintable = {"toString": 0}
    statuses = {
        "a-gpu": {**usual, "processors": [on_gpu]},
        "a-sick": {**usual, "unhealthy": "embed has no working processor"},
        "a-later": {"version": "9.0.0", "unhealthy": None, "processors": [{"name": "tpu:0", "state": "dozing"}]},
        "a-odd": dict.fromkeys(usual, unprintable) | {"processors": [None, dict.fromkeys(on_gpu, unprintable)]},
        "a-word": "up",
    }
    with announcing(port, statuses | {f"z-{number:02}": usual for number in range(22)}):
        expect(page.locator("#node-table tbody tr")).to_have_count(30)
        expect(page.locator("#fleet-summary")).to_contain_text(re.compile("30 nodes.* 1 not healthy"))
        for table, name, shown in [
            ("processor-table", "a-gpu", "3 GiB"),
            ("node-table", "a-sick", "not healthyembed has no working processor"),
            ("node-table", "a-later", "healthy–9.0.0"),
            ("processor-table", "a-later", "tpu:0dozing"),
            ("node-table", "a-odd", "unknown"),
            ("node-table", "a-word", "unknown"),
        ]:
            expect(row(page, table, name)).to_contain_text(shown)
        take_screenshots(page, screenshots)


def check_metrics(node: Node) -> None:
    named = checked_metrics(node)
    of_fleet, others = documented_metrics(of_fleet=True), documented_metrics(of_fleet=False)
    # The other scene requires the rest, some of which need a GPU.
    assert named - others == of_fleet, (named - others) ^ of_fleet


def main(executable: str, folder: str) -> None:
    screenshots = Path(folder)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        broker_pid, port = stack.enter_context(broker(scratch))
        (scratch / "batchd.toml").write_text(CONFIG)

        def join(name: str, *flags: str) -> Node:
            shared = ["--config", str(scratch / "batchd.toml"), "--nats", f"127.0.0.1:{port}", "--node-name", name]
            return Node(stack.enter_context(serving(executable, *shared, *flags)))

        gateway = join("gate", "--gateway")
        with signed_in(gateway, screenshots) as page:
            expect(page.locator("#queue-table")).to_have_text("No node with a model has joined.")
            workers = {name: join(name) for name in [HOSTILE, "worker"]}
            expect_nodes(page, ["gate (this)", HOSTILE, "worker"])
            expect(page.locator(".of-models:visible")).to_have_count(0)
            expect(page.locator("#tiles")).not_to_contain_text("Backlog")
            check_every_node(page, workers)
            with frozen(workers[HOSTILE].status()["daemon"]["pid"]):
                expect_nodes(page, ["gate (this)", "worker"])
                expect(page.locator("#processor-table tbody td:first-child")).to_have_text(["worker"] * 2)
            check_crowd(page, port, workers["worker"], screenshots / "gateway")

        with signed_in(workers["worker"], screenshots) as page:
            expect_nodes(page, ["worker (this)", HOSTILE, "gate"])
            expect(page.locator("#models")).to_be_visible()
            check_every_node(page, workers)
            check_metrics(gateway)
            check_metrics(workers["worker"])
            with frozen(broker_pid):
                expect(page.locator("#fleet-summary")).to_contain_text("The broker cannot be used")
                expect_nodes(page, ["worker (this)"])
                expect(page.locator("#node-table")).to_contain_text("no broker")
                expect(page.locator("#processor-table tbody tr")).to_have_count(2)
                take_screenshots(page, screenshots / "no-broker")
            expect_nodes(page, ["worker (this)", HOSTILE, "gate"])
    print("the fleet passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
