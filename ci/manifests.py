"""Gives what the Kubernetes manifests hold to the programs that would read it: batchd, nats-server and Prometheus.

usage: manifests.py BATCHD KUBERNETES_FOLDER
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml  # type: ignore[import-untyped]

# NATS would take its start for a number.
SECRET = "12e4f00d"


def find(file: Path, kind: str) -> Any:
    return next(document for document in yaml.safe_load_all(file.read_text()) if document["kind"] == kind)


def run_on(text: str, *command: str, variables: dict[str, str] | None = None) -> None:
    with TemporaryDirectory() as folder:
        file = Path(folder, "mounted")
        file.write_text(text)
        ended = subprocess.run([*command, file], capture_output=True, text=True, env=os.environ | (variables or {}))
    assert ended.returncode == 0, f"{command[0]}: {ended.stdout}{ended.stderr}"


def environment(container: Any) -> dict[str, str]:
    """As the kubelet makes it: a value may name the variables before it."""
    made: dict[str, str] = {}
    for variable in container["env"]:
        is_secret = "secretKeyRef" in variable.get("valueFrom", {})
        value = variable.get("value", SECRET if is_secret else "nats-0")
        made[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: made[name[1]], value)
    return made


def check_nats(file: Path) -> None:
    (container,) = find(file, "StatefulSet")["spec"]["template"]["spec"]["containers"]
    run_on(find(file, "ConfigMap")["data"]["nats.conf"], "nats-server", "-t", "-c", variables=environment(container))


def scrape(pod: str, items: int, work: int | None, writable: int = 1, **others: str) -> list[dict[str, str]]:
    """One node's series, with the labels that the Prometheus Operator adds."""
    target = {"namespace": "batchd-fleet", "container": "gateway", "pod": pod, "model": "minilm", **others}
    of_model = ",".join(f'{name}="{value}"' for name, value in target.items())
    of_node = of_model.replace(f',model="{target["model"]}"', "")
    values = {
        f"batchd_fleet_items{{{of_model}}}": items,
        f"batchd_fleet_work_seconds{{{of_model}}}": work,
        f"batchd_store_writable{{{of_node}}}": writable,
    }
    return [{"series": series, "values": str(value)} for series, value in values.items() if value is not None]


def check_query(file: Path) -> None:
    (trigger,) = find(file, "ScaledObject")["spec"]["triggers"]
    busy = scrape("a", 5000, 300)
    cases = {
        "idle": (scrape("a", 0, 0), 0),
        "two gateways count once": (busy + scrape("b", 5000, 300), 300),
        "no speed is known": (scrape("a", 5000, None), 1),
        "one gateway is cut off": (busy + scrape("b", 9000, 900, writable=0), 300),
        "the broker is away": (scrape("a", 5000, 300, writable=0), None),
        "another fleet": (busy + scrape("a", 9000, 900, namespace="other"), 300),
        "another model": (busy + scrape("b", 9000, 900, model="other"), 300),
    }
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": series,
            "promql_expr_test": [
                {"expr": trigger["metadata"]["query"], "exp_samples": [] if value is None else [{"value": value}]}
            ],
        }
        for name, (series, value) in cases.items()
    ]
    run_on(json.dumps({"tests": tests}), "promtool", "test", "rules")


def main(executable: str, folder: str) -> None:
    for name in ["batchd.yaml", "fleet/nodes.yaml"]:
        run_on(find(Path(folder, name), "ConfigMap")["data"]["batchd.toml"], executable, "check")
    check_nats(Path(folder, "fleet/nats.yaml"))
    check_query(Path(folder, "fleet/scaling.yaml"))


if __name__ == "__main__":
    main(*sys.argv[1:])
