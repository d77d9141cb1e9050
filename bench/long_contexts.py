#!/usr/bin/env python3
"""Compare builds of Moraine on long prompts and long contexts. None of it needs a GPU.

host-kv PROGRAM...        decode with nine tenths of a GQA context in RAM, beside an emulated GPU whose
                          link has a fifth of the rate at which the last program's CPU attends
link PROGRAM...           the bytes that cross the link for a prompt of 32,768, over the missing experts'
beside PROGRAM...         a long prompt and a decoding request, each alone and then together
prefill PROGRAM... --model GGUF   a prompt of 8,192 on the CPU, and attention's part of it
disk PROGRAM... --model GGUF      a prompt with three quarters of the experts on disk, against fio
"""

import argparse
import itertools
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from oracle.check import request, serve
from scripted_model import BASE_VOCAB, gguf
from synth_model import header

PATIENCE = 3600  # seconds
EMULATED = ['gpu.devices=["emulated"]', "gpu.memory=4GiB", "cpu.threads=1"]
WIDTH = 256


def write_model(path: Path, layers: int, heads: int, kv_heads: int, head: int, experts: int = 0) -> int:
    """A random model in F32. Returns the bytes of its experts."""
    hidden = 512 if experts else WIDTH
    keys = {
        "block_count": layers,
        "context_length": 65536,
        "embedding_length": WIDTH,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    layer |= {"attn_q": (heads * head, WIDTH), "attn_output": (WIDTH, heads * head)}
    layer |= {f"attn_{part}": (kv_heads * head, WIDTH) for part in "kv"}
    mlp = {"ffn_gate": (hidden, WIDTH), "ffn_up": (hidden, WIDTH), "ffn_down": (WIDTH, hidden)}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 2}
        layer |= {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}
        layer["ffn_gate_inp"] = (experts, WIDTH)
    else:
        layer |= mlp
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (BASE_VOCAB, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(1)
    tensors = {
        f"{name}.weight": rng.normal(0, shape[-1] ** -0.5, shape) if len(shape) > 1 else np.ones(shape)
        for name, shape in shapes.items()
    }
    path.write_bytes(gguf(header("llama", keys, BASE_VOCAB), tensors))
    return layers * experts * 3 * 4 * hidden * WIDTH


def sets(*settings: str) -> list[str]:
    return [f"--set={each}" for each in ("kv.disk=0", *settings)]


def served(program: Path, model: Path, *settings: str) -> AbstractContextManager[int]:
    """A random model repeats itself, which would flatter a build that drafts."""
    drafts = b"[speculation]" in subprocess.run([program, "config"], capture_output=True, check=True).stdout
    words = [
        str(program),
        "serve",
        "{model}",
        "--port",
        "{port}",
        *sets(*settings, *["speculation.drafter=off"] * drafts),
    ]
    return serve(shlex.join(words), model, PATIENCE)


def complete(port: int, prompt: list[int], tokens: int) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "logprobs": 1}
    status, reply = request(port, "/v1/completions", body, PATIENCE)
    if status != 200:
        sys.exit(reply.decode())
    return json.loads(reply)


def prompt_of(length: int, seed: int = 1) -> list[int]:
    return random.Random(seed).choices(range(256), k=length)


def profile(program: Path, model: Path, prompt: int, *settings: str) -> tuple[Any, list[Any]]:
    """The summary, and the events of the trace."""
    with tempfile.TemporaryDirectory() as out:
        words = [str(program), "profile", str(model), f"--prompt={prompt}", "--generate=1", f"--output={out}"]
        subprocess.run([*words, *sets("gpu.devices=none", *settings)], check=True, capture_output=True)
        summary, trace = (json.loads(Path(out, name).read_text()) for name in ("summary.json", "trace.json"))
    return summary, trace["traceEvents"]


def host_kv(programs: list[Path], model: Path) -> None:
    layers, kv_heads, head, length = 4, 1, 128, 16384
    write_model(model, layers, 8 * kv_heads, kv_heads, head)
    kv_bytes = length * layers * kv_heads * head * 4
    prompt = prompt_of(length)
    context = [f"model.context={length + 256}", "server.parallel=1"]
    with served(programs[-1], model, "gpu.devices=none", "cpu.threads=1", *context) as port:
        short, long = (
            complete(port, each, 64)["timings"]["predicted_per_second"] for each in (prompt[:1], prompt)
        )
    rate = kv_bytes / (1 / long - 1 / short)
    print(f"one core attends to {rate / 1e9:.1f} GB/s")

    tiers = [f"kv.vram={kv_bytes // 10}", f"kv.host={2 * kv_bytes}", f"gpu.link={rate / 5e6:.0f}MB/s"]
    with ExitStack() as servers:
        ports = [servers.enter_context(served(each, model, *EMULATED, *context, *tiers)) for each in programs]
        rounds = [[complete(port, prompt, 64) for port in ports] for _ in range(5)]
    first = rounds[0][0]["choices"][0]["logprobs"]["content"]
    for program, replies in zip(programs, zip(*rounds, strict=True), strict=True):
        speed = statistics.median(reply["timings"]["predicted_per_second"] for reply in replies)
        pairs = [
            pair
            for reply in replies
            for pair in zip(first, reply["choices"][0]["logprobs"]["content"], strict=True)
        ]
        wrong = sum(a["id"] != b["id"] for a, b in pairs)
        apart = max(abs(a["logprob"] - b["logprob"]) for a, b in pairs)
        print(
            f"{program}: {speed:.1f} tok/s; {wrong} tokens differ, and log-probabilities by up to {apart:.1e}"
        )


def link_bytes(port: int) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        return float(re.findall(r'transferred_bytes_total\{path="link"\} (\S+)', reply.read().decode())[0])


def link(programs: list[Path], model: Path) -> None:
    """An emulated GPU is no faster than the CPU, so only a part of the missing experts is streamed to it."""
    experts = write_model(model, 3, 1, 1, 32, experts=32)
    missing = experts * 3 // 4
    for program in programs:
        with served(
            program, model, *EMULATED, "model.context=33000", f"experts.vram={experts - missing}"
        ) as port:
            before = link_bytes(port)
            complete(port, prompt_of(32768), 1)
            time.sleep(1)  # A step is counted just after its reply has gone.
            moved = link_bytes(port) - before
            uses = json.loads(request(port, "/status", None, PATIENCE)[1])["experts"]
        share = uses["link"] / (uses["link"] + uses["cpu"])
        print(f"{program}: {moved / missing:.2f} times the missing experts, for {share:.0%} of their uses")


def beside(programs: list[Path], model: Path) -> None:
    experts = write_model(model, 4, 1, 1, 32, experts=32)
    settings = [*EMULATED, "model.context=16384", f"experts.vram={experts // 4}", "gpu.link=200MB/s"]

    def prompt_seconds(port: int, seed: int) -> float:
        return float(complete(port, prompt_of(8192, seed), 1)["timings"]["prompt_ms"]) / 1000

    for program in programs:
        with served(program, model, *settings) as port, ThreadPoolExecutor() as pool:
            alone = prompt_seconds(port, 1)
            body = json.dumps({"prompt": [1], "max_tokens": 16000, "ignore_eos": True, "stream": True})
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body.encode()) as stream:
                arrivals = (time.monotonic() for line in stream if line.startswith(b"data:"))
                quiet = list(itertools.islice(arrivals, 200))
                prompt = pool.submit(prompt_seconds, port, 2)
                busy = list(itertools.takewhile(lambda _, waited=prompt: not waited.done(), arrivals))  # type: ignore[misc]
        usual, loaded = (len(times) / (times[-1] - times[0]) for times in (quiet, busy))
        pause = max(later - earlier for earlier, later in itertools.pairwise(busy))
        print(
            f"{program}: the prompt takes {alone:.1f} s alone and {prompt.result():.1f} s beside a decoder, "
            f"which slows from {usual:.0f} to {loaded:.0f} tok/s and pauses for up to {pause:.2f} s"
        )


def prefill(programs: list[Path], model: Path) -> None:
    for program in programs:
        summary, events = profile(program, model, 8192, "model.context=8448")
        end = max(event["ts"] + event["dur"] for event in events if event["name"] == "prefill")
        attention = (
            sum(event["dur"] for event in events if event["name"] == "attention" and event["ts"] < end) / 1e6
        )
        seconds = summary["prefill"]["wall_ms"] / 1000
        print(f"{program}: {8192 / seconds:.0f} tok/s; attention takes {attention:.1f} s of {seconds:.1f}")


def fio_rate(model: Path, spinners: int) -> float:
    """In GB/s, into huge pages as Moraine reads. A virtual disk slows down while the cores are busy."""
    words = [
        "fio",
        "--name=read",
        f"--filename={model}",
        "--readonly",
        "--direct=1",
        "--bs=1M",
        "--iodepth=32",
    ]
    words += ["--ioengine=io_uring", "--output-format=json"]
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(spinners)]
    try:
        result = subprocess.run(
            words,
            env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
            capture_output=True,
            check=True,
        )
    finally:
        for spinner in busy:
            spinner.kill()
            spinner.wait()
    return float(json.loads(result.stdout)["jobs"][0]["read"]["bw_bytes"]) / 1e9


def disk(programs: list[Path], model: Path) -> None:
    words = [str(programs[-1]), "plan", str(model), "--json", *sets("gpu.devices=none")]
    plan = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    quarter = f"experts.host={plan['host']['experts'] // 4}"
    rounds = [
        [fio_rate(model, 0), fio_rate(model, plan["threads"])]
        + [profile(program, model, 64, quarter)[0]["prefill"]["buses"]["disk"]["gbs"] for program in programs]
        for _ in range(5)
    ]
    idle, busy, *rates = map(statistics.median, zip(*rounds, strict=True))
    print(f"fio reads {idle:.2f} GB/s, and {busy:.2f} while as many cores are busy as compute a prompt")
    for program, rate in zip(programs, rates, strict=True):
        print(f"{program}: {rate:.2f} GB/s, {rate / idle:.0%} and {rate / busy:.0%} of those")


BENCHMARKS: dict[str, Callable[[list[Path], Path], None]] = {
    "host-kv": host_kv,
    "link": link,
    "beside": beside,
    "prefill": prefill,
    "disk": disk,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("programs", type=Path, nargs="+")
    parser.add_argument("--model", type=Path)
    args = parser.parse_args()
    if (args.model is not None) != (args.benchmark in ("prefill", "disk")):
        parser.error("prefill and disk take a --model, and the others write their own")
    with tempfile.TemporaryDirectory() as folder:
        BENCHMARKS[args.benchmark](args.programs, args.model or Path(folder, "model.gguf"))


if __name__ == "__main__":
    main()
