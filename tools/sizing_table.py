#!/usr/bin/env python3
"""Print the tables of docs/using/sizing.md: what `moraine plan` predicts for each model on each machine.

The models are sparse files of published shapes, and the machines are machine files, so nothing is downloaded
and no GPU is needed. No setting is given, so every size is the planner's own choice.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Plan = dict[str, Any]  # what `moraine plan --json` prints
DOES_NOT_FIT = 3  # the program's exit status


@dataclass(frozen=True)
class Machine:
    vram: int  # GiB, as sold
    ram: int  # GiB, as sold
    cores: int
    ram_rate: int  # GB/s
    pcie_rate: int  # GB/s

    @property
    def name(self) -> str:
        return f"{self.vram} + {self.ram}"

    @property
    def free_vram(self) -> int:
        return self.vram - 1

    @property
    def free_ram(self) -> int:
        return self.ram - min(8, self.ram // 8)

    def toml(self) -> str:
        return (
            f'[host]\nmemory = "{self.free_ram}GiB"\ncores = {self.cores}\n'
            f'bandwidth = "{self.ram_rate}GB/s"\n'
            f'[[gpu]]\nmemory = "{self.free_vram}GiB"\nlink = "{self.pcie_rate}GB/s"\n'
            '[disk]\nfree = "1TiB"\nbandwidth = "3GB/s"\n'
        )


MACHINES = [
    Machine(vram=8, ram=32, cores=8, ram_rate=45, pcie_rate=12),
    Machine(vram=12, ram=96, cores=16, ram_rate=80, pcie_rate=25),
    Machine(vram=24, ram=64, cores=16, ram_rate=80, pcie_rate=25),
    Machine(vram=24, ram=128, cores=16, ram_rate=80, pcie_rate=25),
    Machine(vram=24, ram=192, cores=16, ram_rate=80, pcie_rate=25),
    Machine(vram=24, ram=512, cores=32, ram_rate=200, pcie_rate=25),
    Machine(vram=96, ram=256, cores=32, ram_rate=200, pcie_rate=50),
    Machine(vram=80, ram=1024, cores=64, ram_rate=400, pcie_rate=50),
]
MODELS = {  # the arguments of synth_model.py
    "Qwen3-30B-A3B, Q4_K_M": ["qwen3-30b-a3b"],
    "Qwen3-Next-80B-A3B, Q4_K_M": ["qwen3-next-80b-a3b"],
    "gpt-oss-120b, MXFP4": ["gpt-oss-120b"],
    "Qwen3.8-Flash-Next, Q4_K_M": ["qwen3.8-flash-next"],
    "Qwen3-235B-A22B, Q3_K experts": ["qwen3-235b-a22b", "--experts", "q3_k"],
    "Qwen3-235B-A22B, Q4_K_M": ["qwen3-235b-a22b"],
    "DeepSeek V4 Flash, MXFP4 experts": ["deepseek-v4-flash", "--experts", "mxfp4"],
    "GLM-5.3-Flash, Q4_K_M": ["glm-5.3-flash"],
    "DeepSeek V4.1 Flash, MXFP4 experts": ["deepseek-v4.1-flash", "--experts", "mxfp4"],
    "DeepSeek V3, Q4_K_M": ["deepseek-v3"],
}


def write_hollow(recipe: list[str], path: Path) -> None:
    tool = Path(__file__).with_name("synth_model.py")
    subprocess.run([sys.executable, tool, "--hollow", *recipe, path], check=True, stdout=subprocess.DEVNULL)


def make_plan(program: Path, model: Path, machine: Machine) -> Plan:
    described = model.with_name("machine.toml")
    described.write_text(machine.toml())
    result = subprocess.run(
        [program, "plan", model, "--machine", described, "--json"], capture_output=True, text=True
    )
    if result.returncode not in (0, DOES_NOT_FIT):
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def rounded(speed: float) -> str:
    """Two significant digits, which is more than a prediction deserves."""
    return f"{float(f'{speed:.2g}'):,g}"


def speeds(plan: Plan) -> str:
    predicted = plan["predicted"]
    is_tight = plan["expert_mode"] in ("mmap", "cached")
    where = " disk" if plan["disk"]["experts"] else " tight" if is_tight else ""
    return f"{rounded(predicted['decode_tps'])} / {rounded(predicted['prefill_tps'])}{where}"


def tokens_in_vram(plan: Plan) -> str:
    tokens = (plan["gpus"][0]["kv"] + plan["gpus"][0]["shared"]) // plan["kv_bytes_per_token"]
    return "all" if tokens >= plan["context"] else f"{tokens // 1000:,}k" if tokens >= 1000 else str(tokens)


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    first, *rest = (f"| {' | '.join(row)} |" for row in [heading, *rows])
    print(first, "|" + "---|" * len(heading), *rest, "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    program = parser.parse_args().program.resolve()

    sizes, plans = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        for name, recipe in MODELS.items():
            write_hollow(recipe, model)
            sizes[name] = f"{model.stat().st_size / 1e9:.0f} GB"
            plans[name] = [make_plan(program, model, machine) for machine in MACHINES]

    def cells(name: str, show: Callable[[Plan], str]) -> list[str]:
        return [show(plan) if plan["fits"] else "no" for plan in plans[name]]

    names = [machine.name for machine in MACHINES]
    print_table(["Model", "File", *names], [[name, sizes[name], *cells(name, speeds)] for name in MODELS])
    print_table(["Model", *names], [[name, *cells(name, tokens_in_vram)] for name in MODELS])
    print_table(
        ["VRAM + RAM, in GiB", *names],
        [
            ["Free, in GiB", *(f"{each.free_vram} + {each.free_ram}" for each in MACHINES)],
            ["Cores", *(str(each.cores) for each in MACHINES)],
            ["RAM, in GB/s", *(str(each.ram_rate) for each in MACHINES)],
            ["PCIe, in GB/s", *(str(each.pcie_rate) for each in MACHINES)],
        ],
    )


if __name__ == "__main__":
    main()
