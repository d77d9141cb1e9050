#!/usr/bin/env python3
"""Compare the decode speed that a first run predicts with the one that it then measures.

Each run gets an empty cache folder, so no rate is remembered from another. Beside each error is the rate of
RAM just before that decode, which on a virtual machine can change between the prediction and the run.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

DEVICES = {"CPU": ["gpu.devices=none"], "emulated": ['gpu.devices=["emulated"]', "gpu.memory=8GiB"]}


def first_run(program: Path, model: Path, settings: list[str], tokens: int) -> tuple[float, float, float]:
    """Return the predicted and the measured tokens a second, and RAM's GB a second."""
    sets = [
        f"--set={text}" for text in ("model.context=2048", "kv.disk=0", "speculation.drafter=off", *settings)
    ]
    command = [str(program), "bench", str(model), "--json", "--prompt=64", f"--generate={tokens}", *sets]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    predicted = re.search(r"predicted: decode (\S+) tok/s", result.stderr)
    assert predicted, result.stderr
    report = json.loads(result.stdout)
    return float(predicted[1]), report["decode_tps"], report["host_bandwidth_gbs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--program", type=Path, default=Path("build/moraine"))
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    for model in options.models:
        for device, settings in DEVICES.items():
            runs = [
                first_run(options.program, model, settings + options.set, options.tokens)
                for _ in range(options.rounds)
            ]
            predicted, measured, _ = (statistics.median(values) for values in zip(*runs, strict=True))
            errors = ", ".join(f"{100 * (guess / real - 1):+.0f}% at {ram:.0f}" for guess, real, ram in runs)
            print(
                f"{model.name:28} {device:9} predicted {predicted:7.1f}, measured {measured:7.1f}: {errors}"
            )


if __name__ == "__main__":
    main()
