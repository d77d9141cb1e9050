#!/usr/bin/env python3
"""Time embedding 256 passages beside a peer's server, and a chat's speed while they are embedded.

The servers take turns, and the table has the medians over the rounds.
"""

import argparse
import json
import random
import re
import shlex
import statistics
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))
from oracle.check import request, serve

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT = 600


def passages() -> list[str]:
    """Runs of 20 to 200 words from the licence."""
    words = re.findall(r"[A-Za-z]+[,.]?", (ROOT / "LICENSE").read_text())
    dice = random.Random(1)
    starts = [dice.randrange(len(words) - 200) for _ in range(256)]
    return [" ".join(words[start : start + dice.randint(20, 200)]) for start in starts]


def post(port: int, path: str, body: dict[str, Any]) -> Any:
    status, reply = request(port, path, body, TIMEOUT)
    if status != 200:
        sys.exit(reply.decode())
    return json.loads(reply)


def embed(port: int, texts: list[str]) -> float:
    """Return the passages a second."""
    start = time.monotonic()
    reply = post(port, "/v1/embeddings", {"model": "encoder", "input": texts})
    return len(reply["data"]) / (time.monotonic() - start)


def chat(port: int) -> float:
    """Return the tokens a second."""
    body = {"prompt": "The glacier", "max_tokens": 64, "ignore_eos": True, "temperature": 0}
    return float(post(port, "/v1/completions", body)["timings"]["predicted_per_second"])


def chat_beside(port: int, texts: list[str]) -> float:
    done = threading.Event()

    def index() -> None:
        while not done.is_set():
            embed(port, texts)

    indexer = threading.Thread(target=index)
    indexer.start()
    time.sleep(0.3)
    speed = chat(port)
    done.set()
    indexer.join()
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("chat_model", type=Path)
    parser.add_argument(
        "--peer", action="append", default=[], help="a command with {model} and {port}; repeatable"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    settings = [f"models.encoder.path={arguments.encoder}", "kv.disk=0", "speculation.drafter=off"]
    own = [
        str(arguments.program),
        "serve",
        "{model}",
        "--port={port}",
        *(f"--set={text}" for text in settings),
    ]
    texts = passages()
    figures: dict[str, list[float]] = {}
    with ExitStack() as servers:
        port = servers.enter_context(serve(shlex.join(own), arguments.chat_model, TIMEOUT))
        ports = {"Moraine": port}
        for command in arguments.peer:
            ports[command] = servers.enter_context(serve(command, arguments.encoder, TIMEOUT))
        for each in ports.values():
            embed(each, texts)
        for _ in range(arguments.rounds):
            for name, each in ports.items():
                figures.setdefault(f"passages a second: {name}", []).append(embed(each, texts))
            alone = chat(port)
            figures.setdefault("chat alone, in tok/s", []).append(alone)
            figures.setdefault("chat meanwhile, in % of that", []).append(
                100 * chat_beside(port, texts) / alone
            )
    for name, values in figures.items():
        print(f"{statistics.median(values):7.1f} ({min(values):.1f} to {max(values):.1f})  {name}")


if __name__ == "__main__":
    main()
