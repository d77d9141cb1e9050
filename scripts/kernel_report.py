"""Read each CUDA kernel's registers, local memory and load widths from its machine code.

Usage: scripts/kernel_report.py BUILD [--arch 86 90 120] [--only TEXT]

BUILD is a configured folder whose CUDA module has been built. The code for an architecture that it
lacks is compiled here, with the build's own commands. It fails if any kernel uses local memory, which
is where registers spill. It needs no GPU, but `cuobjdump` and `nvdisasm` beside this Python or on PATH.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

WIDTHS = (1, 2, 4, 8, 16)
# An instruction's name and modifiers, after its address and any predicate.
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)((?:\.\w+)*)")
RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
BYTES_BY_MODIFIER = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


@dataclass
class Kernel:
    registers: int
    stack: int
    shared: int
    local_accesses: int = 0
    loads: Counter[int] = field(default_factory=Counter)  # from global memory, by their bytes

    def spills(self) -> bool:
        return self.stack > 0 or self.local_accesses > 0


def parse(resources: str, code: str) -> dict[str, Kernel]:
    """The kernels by mangled name, from what `cuobjdump -res-usage` and `-sass` print."""
    kernels = {
        name: Kernel(int(registers), int(stack), int(shared))
        for name, registers, stack, shared in RESOURCES.findall(resources)
    }
    for listing in code.split("Function : ")[1:]:
        kernel = kernels[listing.split(maxsplit=1)[0]]
        for name, modifiers in INSTRUCTION.findall(listing):
            if name in ("LDL", "STL"):
                kernel.local_accesses += 1
            elif name in ("LDG", "LD", "LDGSTS"):
                sizes = [
                    BYTES_BY_MODIFIER[each] for each in modifiers.split(".") if each in BYTES_BY_MODIFIER
                ]
                kernel.loads[sizes[0] if sizes else 4] += 1
    return kernels


def short_name(mangled: str) -> str:
    whole = subprocess.run(["c++filt", mangled], capture_output=True, text=True, check=True).stdout
    name = re.sub(r"(\w+|\(anonymous namespace\))::", "", whole)
    return name.partition("entry<")[2].rpartition(">(")[0].strip().replace(" >", ">")


def dump(option: str, arch: int, code: Path) -> str:
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin")
    path = os.pathsep.join([*map(str, packaged), os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    if program is None:
        sys.exit("kernel_report: cuobjdump was not found: run `make lint-kernels`, which installs it")
    command = [program, option, "-arch", f"sm_{arch}", str(code)]
    return subprocess.run(
        command, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def examine(entry: dict[str, str], arch: int) -> dict[str, Kernel]:
    """The kernels of one entry of compile_commands.json."""
    words = shlex.split(entry["command"])
    code = Path(entry["directory"], words[words.index("-o") + 1])
    with tempfile.TemporaryDirectory() as folder:
        if not re.search(rf"\bsm_{arch}\b", entry["command"]):
            code = Path(folder, "code.cubin")
            words[words.index("-o") + 1] = str(code)
            kept = [word for word in words if word != "-c" and not word.startswith("--generate-code")]
            subprocess.run([*kept, "-cubin", f"-arch=sm_{arch}"], cwd=entry["directory"], check=True)
        kernels = parse(dump("-res-usage", arch, code), dump("-sass", arch, code))
    return {short_name(name): kernel for name, kernel in kernels.items()}


def table(arch: int, kernels: dict[str, Kernel]) -> str:
    def row(name: str, *cells: object) -> str:
        return f"{name:<36}" + "".join(f"{cell:>10}" for cell in cells)

    lines = [row(f"sm_{arch}", "registers", "shared", "stack", *(f"{width} B loads" for width in WIDTHS))]
    for name, kernel in sorted(kernels.items()):
        lines.append(
            row(
                name,
                kernel.registers,
                kernel.shared,
                kernel.stack,
                *(kernel.loads[width] for width in WIDTHS),
            )
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("--arch", type=int, nargs="+", default=[86, 90, 120])
    parser.add_argument("--only", default="", help="only the sources whose paths match this expression")
    arguments = parser.parse_args()
    entries = [
        entry
        for entry in json.loads((arguments.build / "compile_commands.json").read_text())
        if "/moraine_cuda.dir/" in entry["command"]
        and entry["file"].endswith(".cu")
        and re.search(arguments.only, entry["file"])
    ]
    if not entries:
        sys.exit(f"kernel_report: {arguments.build} compiles no such CUDA source")

    spilling: list[str] = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = {arch: [pool.submit(examine, entry, arch) for entry in entries] for arch in arguments.arch}
        for arch, futures in jobs.items():
            kernels = {name: kernel for future in futures for name, kernel in future.result().items()}
            if not kernels:
                sys.exit(f"kernel_report: no kernel for sm_{arch} could be read")
            print(table(arch, kernels), end="\n\n", flush=True)
            spilling += [f"{name} on sm_{arch}" for name, kernel in kernels.items() if kernel.spills()]
    if spilling:
        sys.exit(f"kernel_report: these kernels use local memory: {', '.join(spilling)}")


if __name__ == "__main__":
    main()
