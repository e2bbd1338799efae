"""What the steps share: the bundle's programs and text, and random models of real shapes."""

import json
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any
from urllib.request import urlopen

import torch
from daemon import serving
from transformers import BertConfig, BertModel, logging

BUNDLE = Path(__file__).resolve().parent
BATCHD = str(BUNDLE / "bin/batchd")
# Layers, width, and the most tokens in a text.
SHAPES = {"MiniLM-L6": (6, 384, 256), "BERT-base": (12, 768, 512)}


class Host:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_simulated = "SIMGPU_DIR" in os.environ
        self.torch_device = "cpu" if self.is_simulated else "cuda"
        self.texts = read_texts()
        logging.disable_progress_bar()
        # A host with PyTorch may have no other copy of CUDA's libraries.
        of_pytorch = sorted(map(str, Path(torch.__file__).parent.parent.glob("nvidia/*/lib")))
        folders = [os.environ.get("LD_LIBRARY_PATH"), *of_pytorch, "/usr/local/cuda/lib64"]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        os.environ["PATH"] = f"{BUNDLE / 'bin'}:{os.environ['PATH']}:/usr/local/cuda/bin"

    def model(self, name: str) -> str:
        folder = self.folder / name
        if not (folder / "modules.json").exists():
            write_random_model(folder, *SHAPES[name])
        return str(folder)

    @contextmanager
    def serve(self, name: str) -> Iterator[str]:
        """Yields the URL of a daemon with default settings, which must be on the tuned path."""
        with serving(BATCHD, "--device", "cuda:0", "--model", self.model(name)) as url:
            served = status(url)["processors"][0]["models"][self.model(name)]
            if served["path"] != "cuda f16" or served["rejected_paths"]:
                raise RuntimeError(f"{name} is not on the tuned path: {served}")
            yield url


def read_texts() -> list[str]:
    if (BUNDLE / "texts.jsonl").exists():
        return [json.loads(line)["text"] for line in (BUNDLE / "texts.jsonl").read_bytes().splitlines() if line.strip()]
    paragraphs = (BUNDLE / "manual.md").read_text(encoding="utf-8").split("\n\n")
    return [paragraph for paragraph in paragraphs if paragraph[:1].isalpha()]


def write_random_model(folder: Path, layers: int, width: int, max_tokens: int) -> None:
    torch.manual_seed(1)
    # With the usual, smaller weights, attention is nearly even and a fault in it would hardly show.
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=12,
        initializer_range=1.2 / width**0.5,
    )
    model = BertModel(config)
    for vector in (parameter.data for parameter in model.parameters() if parameter.dim() == 1):
        vector += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)
    shutil.copytree(BUNDLE / "tokenizer", folder, dirs_exist_ok=True)

    (folder / "pooling").mkdir(exist_ok=True)
    paths = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
    files = {
        "sentence_bert_config.json": {"max_seq_length": max_tokens},
        "pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def status(url: str) -> Any:
    with urlopen(f"{url}/v1/status") as answer:
        return json.load(answer)


def run(*command: object, **variables: str) -> str:
    """What a command prints. If it fails, the error has the end of all that it wrote."""
    words = list(map(str, command))
    with Popen(words, stdout=PIPE, stderr=PIPE, text=True, env=os.environ | variables, start_new_session=True) as child:
        try:
            output, errors = child.communicate()
        except BaseException:
            # The daemons that it started would stay on the GPU during the later steps.
            os.killpg(child.pid, signal.SIGKILL)
            raise
    if child.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {child.returncode}:\n{errors[-3000:]}{output[-6000:]}")
    return output


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
