"""Checks that `batchd run` reads what pandas and pyarrow write, and that they and NumPy load what it writes.

usage: python ci/job_files.py PATH_TO_BATCHD
"""

import datetime
import decimal
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from daemon import embed, serving

BATCHD = str(Path(sys.argv[1]).resolve())
FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IDS = ["007", "008", "1e3", "=1+1"]
TEXTS = ["Hello, world", 'Café "au lait"\nand tea', None, "日本語"]


def run(model: object, *arguments: str, status: int = 0) -> None:
    command = [BATCHD, "run", "--model", str(model), "--device", "cpu", "--overwrite", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == status, f"{arguments}: {ended.stderr}"


def embeddings_load_in_each_library() -> None:
    with serving(BATCHD, "--model", MINILM, "--device", "cpu") as url:
        expected = np.array(embed(url, [f"q: {text}" for text in TEXTS]), dtype=np.float32)
    expected[2] = np.nan
    pd.DataFrame({"id": IDS, "text": TEXTS}).to_csv("in.csv", sep=";", encoding="utf-16")
    for name in ["out.parquet", "out.npy", "out.jsonl"]:
        run(MINILM, "in.csv", "--prompt", "q: ", "--output", name, status=3)

    table = pq.read_table("out.parquet")
    assert table.schema.field("output").type == pa.list_(pa.float32(), 384), table.schema
    for metadata in [table.schema.metadata, pq.read_metadata("out.parquet").metadata]:
        facts = [metadata[f"batchd.{key}".encode()].decode() for key in ["model", "prompt", "precision", "revision"]]
        assert facts[:3] == [MINILM, "q: ", "auto"] and len(facts[3]) == 40, facts
    frame = pd.read_parquet("out.parquet")
    np.testing.assert_array_equal(np.stack(frame["output"]), expected, strict=True)
    np.testing.assert_array_equal(np.load("out.npy", mmap_mode="r"), expected, strict=True)

    lines, side = (pd.read_json(name, lines=True, dtype=False) for name in ["out.jsonl", "out.ids.jsonl"])
    np.testing.assert_array_equal(np.stack(lines["output"].dropna()).astype(np.float32), expected[[0, 1, 3]])
    for rows in [frame, lines, side]:
        assert list(rows["id"]) == IDS and list(rows["error"].notna()) == [False, False, True, False], rows
        assert rows["error"][2]["line"] == 5, rows["error"][2]


def parquet_columns_keep_their_types() -> None:
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
    columns = {
        "small": pa.array([7, None, -1] * 900, pa.int16()),
        "huge": pa.array([2**64 - 1, 0, 1] * 900, pa.uint64()),
        "code": pa.array(["007", "", None] * 900, pa.large_string()),
        "guid": pa.array([bytes(range(16)), None, bytes(16)] * 900, pa.uuid()),
        "price": pa.array([decimal.Decimal("1.10"), None, decimal.Decimal("-3")] * 900, pa.decimal128(9, 2)),
        "ratio": pa.array([0.1, float("inf"), None] * 900, pa.float32()),
        "time": pa.array([moment, None, moment] * 900, pa.timestamp("us", "Europe/Paris")),
        "kind": pa.array(["a", "b", None] * 900).dictionary_encode(),
        "tags": pa.array([["a"], [], None] * 900),
        "place": pa.array([{"x": 1, "y": None}, None, {"x": 2, "y": "b"}] * 900),
    }
    pq.write_table(pa.table({"text": ["a", "b", "c"] * 900, **columns}), "in.parquet", row_group_size=1000)
    given = pq.read_table("in.parquet")
    for name in columns:
        run(FIXTURES / "tiny", "in.parquet", "--id-column", name, "--keep", ",".join(columns), "-o", "out.parquet")
        table = pq.read_table("out.parquet")
        for written, original in [("id", name), (name, name)]:
            assert table[written].type == given[original].type, table.schema
            assert table[written].to_pylist() == given[original].to_pylist(), name
    run(FIXTURES / "tiny", "in.parquet", "--id-column", "huge", "--keep", "time,tags,kind", "-o", "out.jsonl")
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["tags"], first["kind"]) == (2**64 - 1, ["a"], "a"), first
    assert datetime.datetime.fromisoformat(first["time"]) == moment, first


def every_usual_codec_is_read_and_shards_are_one_table() -> None:
    Path("parts").mkdir()
    codecs = ["none", "snappy", "gzip", "lz4", "zstd"]
    for number, codec in enumerate(codecs):
        part = pa.table({"id": pa.array([number], pa.int32() if number else pa.int8()), "text": [codec]})
        pq.write_table(part, f"parts/{number}.parquet", compression=codec)
    for shard in range(1, 8):
        run(FIXTURES / "tiny", "parts", "--keep", "text", "--shard", f"{shard}/7", "-o", f"shards/{shard}.parquet")
    frame = pd.read_parquet("shards")
    assert (list(frame["id"]), list(frame["text"])) == ([0, 1, 2, 3, 4], codecs), frame


def scores_and_labels_have_types() -> None:
    pd.DataFrame({"query": ["what"], "text": ["a cat"]}).to_parquet("in.parquet")
    photo = (FIXTURES / "images" / "plain.png").read_bytes()
    pq.write_table(pa.table({"image": [{"bytes": photo, "path": "elsewhere.png"}]}), "images.parquet")
    labels = pa.list_(pa.struct({"label": pa.string(), "score": pa.float32()}))
    for model, source, kind in [
        ("bert-reranker", "in.parquet", pa.float32()),
        ("distilbert-classifier", "in.parquet", labels),
        ("vit-classifier", "images.parquet", labels),
    ]:
        for name in ["out.parquet", "out.jsonl"]:
            run(FIXTURES / "families" / model, source, "--output", name)
        expected = pa.array([json.loads(Path("out.jsonl").read_text())["output"]], kind)
        assert pq.read_table("out.parquet")["output"].combine_chunks() == expected, model


def a_functions_outputs_get_the_type_that_holds_them_all() -> None:
    Path("same.py").write_text("def same(items): return items")
    Path("batchd.toml").write_text('models.same.python = "same.py:same"')
    cases: list[tuple[list[Any], Any]] = [
        ([1, None, 2**62], pa.int64()),
        ([1] * 2000 + [0.1], pa.float64()),
        ([True, False], pa.bool_()),
        (["007", "null"], pa.string()),
        ([[1, 0.5], [2, 3]], pa.list_(pa.float32(), 2)),
        ([[1, 2], [3]], None),
        ([[2**24 + 1]], None),
        ([2**62, 0.5], None),
        (["a", {"b": 1}], None),
    ]
    for values, kind in cases:
        Path("in.jsonl").write_text("".join(json.dumps({"input": value}) + "\n" for value in values))
        run("same", "in.jsonl", "--config", "batchd.toml", "--output", "out.parquet")
        column = pq.read_table("out.parquet")["output"]
        loaded = column.to_pylist() if kind else [json.loads(text) for text in column.to_pylist()]
        assert (column.type, loaded) == (kind or pa.string(), values), column


if __name__ == "__main__":
    for check in [
        embeddings_load_in_each_library,
        parquet_columns_keep_their_types,
        every_usual_codec_is_read_and_shards_are_one_table,
        scores_and_labels_have_types,
        a_functions_outputs_get_the_type_that_holds_them_all,
    ]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            check()
        print(check.__name__.replace("_", " "))
