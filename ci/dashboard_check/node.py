"""A daemon with a key, built-in models on GPUs and a function, and callers that keep it busy."""

import json
import random
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from daemon import serving

KEY = "private-key"
# It would make an element, end an attribute or a label, and split a query.
HOSTILE = "<img src=x onerror=alert(1)>\"'\\&state=#"
FIXTURES = Path("tests/fixtures").resolve()
CONFIG = f"""
api_key = "{KEY}"
devices."cuda:0".labels = ["large"]
models.embed.source = "{FIXTURES}/tiny"
models.rerank = {{ source = "{FIXTURES}/families/bert-reranker", labels = ["large"] }}
pipelines.{json.dumps(HOSTILE)}.only.model = "verify"

[models.verify]
python = "{FIXTURES}/scripted.py:run"
devices = ["cpu"]
replicas = 2
env.TOKEN = "private-value"
"""


class Node:
    def __init__(self, url: str) -> None:
        self.url = url

    def call(self, path: str, body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request) as answer:
            return bytes(answer.read())

    def status(self) -> Any:
        return json.loads(self.call("/v1/status"))

    def fail(self, model: str, request_id: str, item: Any) -> None:
        try:
            self.call("/v1/infer", {"model": model, "id": request_id, "input": [item]})
        except urllib.error.HTTPError as error:
            assert error.code == 422, error.read()
        else:
            raise AssertionError(f"{request_id} did not fail")

    def keep_calling(self, model: str, item: Any, stop: threading.Event) -> None:
        chance = random.Random(model)
        while not stop.wait(chance.uniform(0, 0.2)):
            self.call("/v1/infer", {"model": model, "input": [item] * chance.randint(1, 4)})

    @contextmanager
    def traffic(self) -> Iterator[None]:
        items = {"embed": "the cat", "rerank": ["a cat", "the cat"], "verify": {"sleep": 0.02}}
        stop = threading.Event()
        with ThreadPoolExecutor(len(items)) as pool:
            callers = [pool.submit(self.keep_calling, model, item, stop) for model, item in items.items()]
            try:
                yield
            finally:
                stop.set()
        for caller in callers:
            caller.result()


@contextmanager
def running(executable: str) -> Iterator[Node]:
    with TemporaryDirectory() as folder:
        config = Path(folder, "batchd.toml")
        config.write_text(CONFIG)
        with serving(executable, "--config", str(config), "--state-dir", f"{folder}/store") as url:
            yield Node(url)
