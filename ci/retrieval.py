"""What each precision does to retrieval: how often a query finds its own passage, and the worst cosine to f32.

usage: python ci/retrieval.py PATH_TO_BATCHD MODEL QUERIES.jsonl PASSAGES.jsonl [OTHER_TEXTS.jsonl...]
A passage has an "id" and a "text". A query has a "text", and the ID of its "passage".
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from daemon import embed, serving


def read(file: str) -> list[Any]:
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("batchd")
    parser.add_argument("model")
    parser.add_argument("queries", type=read)
    parser.add_argument("passages", type=read)
    parser.add_argument("others", nargs="*", type=read)
    arguments = parser.parse_args()
    files = [arguments.queries, arguments.passages, *arguments.others]
    own = [[passage["id"] for passage in arguments.passages].index(query["passage"]) for query in arguments.queries]

    exact: list[Any] = []
    for precision in ("f32", "auto", "int8"):
        flags = ["--model", arguments.model, "--precision", precision, "--max-queue-time", "1h"]
        with serving(arguments.batchd, *flags) as url:
            vectors = [np.array(embed(url, [row["text"] for row in rows])) for rows in files]
        vectors = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in vectors]
        exact = exact or vectors
        scores = vectors[0] @ vectors[1].T
        ahead = (scores > scores[range(len(own)), own][:, None]).sum(1)
        recall = ", ".join(f"{(ahead < count).mean():.4f} at {count}" for count in (1, 5, 10))
        cosines = ", ".join(f"{(a * b).sum(1).min():.7f}" for a, b in zip(vectors, exact, strict=True))
        print(f"{precision}: recall {recall}; worst cosine in each file {cosines}", flush=True)


if __name__ == "__main__":
    main()
