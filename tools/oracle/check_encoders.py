"""Compare a server's embeddings and scores with the expected ones in a folder. Standard library only."""

import argparse
import json
import math
import signal
import sys
from pathlib import Path
from typing import Any

from oracle.check import SUFFIX, Case, ServerError, request, serve


def answer(port: int, path: str, body: dict[str, Any], timeout: float) -> Any:
    status, reply = request(port, path, body, timeout)
    if status != 200:
        raise ServerError(f"HTTP {status}: {reply[:200]!r}")
    return json.loads(reply)


def distance(port: int, case: Case, timeout: float) -> float:
    if "embedding" in case:
        reply = answer(port, "/v1/embeddings", {"input": case["text"]}, timeout)
        return math.dist(reply["data"][0]["embedding"], case["embedding"])
    reply = answer(port, "/v1/rerank", {"query": case["query"], "documents": [case["document"]]}, timeout)
    return abs(reply["results"][0]["relevance_score"] - case["score_with_segments"])


def check(command: str, path: Path, most_tokens: float, timeout: float) -> tuple[bool, str]:
    expected = json.loads(path.read_text())
    cases = [case for case in expected["cases"] if len(case["tokens"]) <= most_tokens]
    model = path.resolve().with_name(path.name.removesuffix(SUFFIX) + ".gguf")
    try:
        with serve(command, model, timeout) as port:
            distances = [distance(port, case, timeout) for case in cases]
    except (ServerError, OSError, ValueError) as error:
        return False, str(error)
    limit = expected["tolerance"]
    return all(each <= limit for each in distances), f"max {max(distances):.4f} (limit {limit:.4f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="command line holding {model} and {port}; no shell")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for start-up and for each request")
    parser.add_argument("--most-tokens", type=int, default=math.inf, help="leave out longer inputs")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    paths = sorted(args.directory.glob(f"*{SUFFIX}"))
    if not paths:
        parser.error(f"no *{SUFFIX} files in {args.directory}")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that the server is stopped
    failures = 0
    for path in paths:
        passed, summary = check(args.server, path, args.most_tokens, args.timeout)
        print(f"{'PASS' if passed else 'FAIL'} {path.name.removesuffix(SUFFIX):<22} {summary}", flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
