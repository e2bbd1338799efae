"""Times batchd over HTTP beside the OpenVINO engine with no server, in turns, and prints a table in Markdown.

usage: python ci/beside_openvino.py PATH_TO_BATCHD MODEL... --texts TEXTS.jsonl... --images IMAGE.jpg... [FLAG...]
needs: pip install -r ci/requirements-reference.txt
"""

import argparse
import base64
import json
import os
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

os.environ["CI"] = "true"  # OpenVINO then reports no usage.

import numpy as np
import openvino as ov
import torch
import transformers as hf
from daemon import serving
from transformers.image_utils import load_image

CORES = len(os.sched_getaffinity(0))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "batchd-openvino"
ROUNDS = 5
# The work of a pass is chosen so that it takes about a second on two cores.
WORK = 1.5e11
Batch = list[Any]


class Subject:
    def __init__(self, name: str) -> None:
        self.name, self.config = name, hf.AutoConfig.from_pretrained(name)
        self.takes_images = self.config.model_type in ("vit", "dinov2", "resnet")
        self.has_labels = self.config.architectures[0].endswith("Classification")
        path = CACHE / f"{name.strip('/').replace('/', '--')}.xml"
        if not path.exists():
            ov.save_model(self.converted(), path, compress_to_fp16=False)
        model = ov.Core().read_model(path)
        if self.takes_images:
            model.reshape([-1, 3, 224, 224])
        settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": CORES}
        # Held to AVX2, it would still pick bf16, and fail.
        if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        self.queue = ov.AsyncInferQueue(ov.compile_model(model, "CPU", settings))

    def converted(self) -> Any:
        scorer = hf.AutoModelForImageClassification if self.takes_images else hf.AutoModelForSequenceClassification
        model = (scorer if self.has_labels else hf.AutoModel).from_pretrained(self.name, dtype=torch.float32).eval()
        model.config.use_cache = False
        module, any_size = torch.nn.Module(), torch.export.Dim.DYNAMIC
        module.model = model
        if self.takes_images:
            module.forward = lambda pixels: module.model(pixels)[0]
            inputs, shapes = [torch.rand(2, 3, 224, 224)], [{0: any_size}]
        else:
            module.forward = lambda ids, mask: module.model(ids, attention_mask=mask)[0]
            inputs = [torch.randint(50, 250, (2, 16)), (torch.arange(16) < torch.tensor([[16], [9]])).long()]
            shapes = [{0: any_size, 1: any_size}] * 2
        return ov.convert_model(torch.export.export(module, tuple(inputs), dynamic_shapes=tuple(shapes)))

    def run(self, batches: Callable[[], Iterator[Batch]]) -> None:
        for batch in batches():
            self.queue.start_async(batch)
        self.queue.wait_all()


def text_batches(tokenizer: Any, items: list[Any], limit: int, size: int) -> Iterator[Batch]:
    """Sorted by length, and padded to about `size` tokens."""
    rows = sorted(tokenizer(items, truncation=True, max_length=limit)["input_ids"], key=len, reverse=True)
    while rows:
        count = max(1, size // len(rows[0]))
        taken, rows = rows[:count], rows[count:]
        mask = np.arange(len(taken[0])) < np.array([[len(row)] for row in taken])
        ids = np.full(mask.shape, tokenizer.pad_token_id)
        ids[mask] = np.concatenate(taken)
        yield [ids, mask.astype(np.int64)]


def image_batches(pixels: Any, count: int, size: int) -> Iterator[Batch]:
    return iter([[pixels[:size]]] * (count // size))


def work_of(subject: Subject, file: Path, limit: int) -> tuple[list[Any], list[Callable[[], Iterator[Batch]]]]:
    """The items for batchd, and the same work for OpenVINO at each batch size that it may choose from."""
    config = subject.config
    if subject.takes_images:
        count = 24 if config.model_type == "vit" else 96
        pixels = hf.AutoImageProcessor.from_pretrained(subject.name)([load_image(str(file))] * 4, return_tensors="np")
        batches = [partial(image_batches, pixels["pixel_values"], count, size) for size in (1, 4)]
        return [base64.b64encode(file.read_bytes()).decode()] * count, [*batches]
    tokenizer = hf.AutoTokenizer.from_pretrained(subject.name)
    items: list[Any] = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
    if subject.has_labels and config.num_labels == 1:
        items = [["Which river did the survey team cross first?", text] for text in items]
    ends = np.cumsum([min(limit, len(ids)) for ids in tokenizer(items)["input_ids"]])
    items = items[: max(8, int(ends.searchsorted(WORK * 2 / (12 * config.hidden_size**2 * config.num_hidden_layers))))]
    return items, [partial(text_batches, tokenizer, items, limit, size) for size in (256, 1024)]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def post_all(url: str, bodies: list[bytes]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda body: urllib.request.urlopen(f"{url}/v1/infer", body).read(), bodies))


def compare(subject: Subject, url: str, file: Path, form: str) -> str:
    with urllib.request.urlopen(f"{url}/v1/status") as answer:
        items, choices = work_of(subject, file, json.load(answer)["models"][0]["max_tokens"])
    step = 4 if subject.takes_images else 16
    options = {"top_k": 5} if subject.has_labels and subject.takes_images else {"encoding_format": form}
    bodies = [json.dumps({"input": items[at : at + step]} | options).encode() for at in range(0, len(items), step)]
    theirs = min((partial(subject.run, choice) for choice in choices), key=lambda run: min(seconds(run), seconds(run)))
    post_all(url, bodies)
    rounds = [(seconds(partial(post_all, url, bodies)), seconds(theirs)) for _ in range(ROUNDS)]
    our_rate, their_rate = (len(items) / statistics.median(times) for times in zip(*rounds, strict=True))
    return f"{our_rate:,.1f} / {their_rate:,.1f} = {our_rate / their_rate:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("batchd")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--texts", nargs="+", type=Path, default=[], help='JSON Lines with a "text"')
    parser.add_argument("--images", nargs="+", type=Path, default=[])
    parser.add_argument("--encoding-format", default="base64")
    arguments, flags = parser.parse_known_args()
    for subject in map(Subject, arguments.models):
        with serving(arguments.batchd, "--model", subject.name, *flags) as url:
            files = arguments.images if subject.takes_images else arguments.texts
            cells = [compare(subject, url, file, arguments.encoding_format) for file in files]
            print("|", " | ".join([subject.name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
