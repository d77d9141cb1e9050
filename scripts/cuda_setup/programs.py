"""Running programs that may be missing, broken or hung."""

import os
import subprocess
from pathlib import Path


def run(*command: str | Path, seconds: float = 30) -> subprocess.CompletedProcess[str]:
    """Both streams are in `stdout`. A program that cannot start, or hangs, counts as one that failed."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=seconds,
            env=os.environ | {"LC_ALL": "C"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def complaint(output: str) -> str:
    """The line that says most: the first that reports an error, or else the first."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no message"]
    return next((line for line in lines if "error" in line.lower()), lines[0])[:300]
