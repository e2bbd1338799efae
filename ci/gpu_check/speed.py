"""The steps that measure."""

import json
import time
from typing import Any

import torch
from host import BATCHD, BUNDLE, SHAPES, Host, run, status, table
from sentence_transformers import SentenceTransformer

# For an H100: tokens a second on texts of 128 tokens, the ratio to sentence-transformers, and a lone query's time.
TARGET_RATES = {"MiniLM-L6": 8e6, "BERT-base": 2.4e6}
TARGET_RATIO = 2
TARGET_LONE_MS = {"BERT-base": 1.0}
QUERY = "When does the last ferry leave for the island?"


def texts_of_128_tokens(count: int) -> list[str]:
    """Each word is one token, and the model adds two."""
    vocabulary = json.loads((BUNDLE / "tokenizer/tokenizer.json").read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 1][:5000]
    return [" ".join(words[(text * 131 + place * 37) % len(words)] for place in range(126)) for text in range(count)]


def load(host: Host, url: str, texts: list[str], texts_per_request: int, connections: int) -> Any:
    if host.is_simulated:
        texts_per_request, connections = 1, min(connections, 2)
    file = host.folder / "load.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    pace = ["--concurrency", connections, "--items-per-request", texts_per_request]
    (row,) = json.loads(run(BATCHD, "bench", "--json", "--server", url, "--input", file, *pace))
    if row["errors"]:
        raise RuntimeError(row["first_error"])
    return row


def library_texts_per_second(host: Host, name: str) -> float:
    """In this process with no server, at its best batch size and its fastest pass."""
    model = SentenceTransformer(host.model(name), device=host.torch_device, model_kwargs={"dtype": torch.float16})
    texts = host.texts[:2] if host.is_simulated else host.texts * max(1, 4096 // len(host.texts))
    times = []
    for batch_size in (64, 256, 1024) * 2:
        started = time.perf_counter()
        model.encode(texts, batch_size=batch_size)
        times.append(time.perf_counter() - started)
    return len(texts) / min(times)


def over_http(host: Host) -> str:
    def verdict(is_met: bool) -> str:
        return "" if host.is_simulated else "met" if is_met else "MISSED"

    rows: list[list[object]] = []
    for name in SHAPES:
        with host.serve(name) as url:
            lone_ms = load(host, url, [QUERY], 1, 1)["p50_ms"]
            rate = load(host, url, texts_of_128_tokens(512), 64, 32)["tokens_per_s"]
            real = load(host, url, host.texts, 64, 32)
            shown = status(url)
        library, target_ms = library_texts_per_second(host, name), TARGET_LONE_MS.get(name)
        ratio, processor = real["items_per_s"] / library, shown["processors"][0]
        rows += [
            [
                name,
                "tokens/s at 128 tokens",
                f"{rate:,.0f}",
                f"{TARGET_RATES[name]:,.0f}",
                verdict(rate >= TARGET_RATES[name]),
            ],
            [
                name,
                f"texts/s of real text ({real['tokens_per_s'] / real['items_per_s']:.0f} tokens each)",
                f"{real['items_per_s']:,.1f}",
                "",
                "",
            ],
            [name, "the same by sentence-transformers in f16", f"{library:,.1f}", "", ""],
            [name, "their ratio", f"{ratio:.2f}", TARGET_RATIO, verdict(ratio >= TARGET_RATIO)],
            [
                name,
                "a lone query, median ms",
                f"{lone_ms:.3f}",
                target_ms or "",
                verdict(lone_ms <= target_ms) if target_ms else "",
            ],
            [name, "tokens in a batch", processor["models"][host.model(name)]["batch_tokens"], "", ""],
            [
                name,
                "CPU % of daemon and processor",
                f"{shown['daemon']['cpu_percent']}, {processor['cpu_percent']}",
                "",
                "",
            ],
            [name, "peak GPU memory, MiB", processor["peak_gpu_memory_bytes"] >> 20, "", ""],
        ]
    method = "32 connections send 64 texts each to `/v1/embeddings` for 5 s, after 1 s of the same, and ask for base64."
    return f"{method}\n\n{table(['Shape', 'Measure', 'Result', 'Target on an H100', ''], rows)}"


def batch_sizes(host: Host) -> str:
    texts = host.folder / "128-tokens.txt"
    texts.write_text("\n".join(texts_of_128_tokens(512)))
    sizes = "1,2" if host.is_simulated else "1,4,16,32,64,128,256,512"
    command = [
        BATCHD,
        "bench",
        "--device",
        "cuda:0",
        "--input",
        texts,
        "--batch-sizes",
        sizes,
        "--repeats",
        1,
        "--model",
    ]
    return "\n\n".join(
        f"{name}, 128 tokens a text:\n\n```text\n{run(*command, host.model(name))}```" for name in SHAPES
    )
