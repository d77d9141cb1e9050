"""A CUDA toolkit: where one may be, what its nvcc knows, and which host compiler it accepts."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from cuda_setup.programs import complaint, run

SYSTEM_ROOT = Path("/")

# What the module needs of a toolkit. NVTX is not here, because the module does without it.
PROBE = """\
#include <cublas_v2.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <span>
__global__ void probe(__half* x) { *x = __float2half(rsqrtf(2.0f)); }
"""


class Unsuitable(Exception):
    """Why a toolkit cannot be used, as the end of a sentence about it."""


class NoHostCompiler(Unsuitable):
    def __init__(self, reason: str, newest_gcc: int) -> None:
        super().__init__(reason)
        self.newest_gcc = newest_gcc  # the newest that this nvcc accepts


def numbers_in(path: Path) -> list[int]:
    """A key that puts cuda-12.10 after cuda-12.9."""
    return [int(number) for number in re.findall(r"\d+", path.name)]


def installed_compilers() -> list[Path]:
    """Every nvcc in the usual places, the preferred one first."""
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots += [SYSTEM_ROOT / "usr/local/cuda", SYSTEM_ROOT / "opt/cuda"]
    versioned = sorted(SYSTEM_ROOT.glob("usr/local/cuda-*"), key=numbers_in, reverse=True)
    folders = [
        *(root / "bin" for root in roots),
        *map(Path, os.get_exec_path()),
        *(root / "bin" for root in versioned),
    ]
    by_file: dict[Path, Path] = {}
    for folder in folders:
        if nvcc := shutil.which("nvcc", path=folder):
            by_file.setdefault(Path(nvcc).resolve(), Path(nvcc).absolute())
    return list(by_file.values())


def host_compilers(project_compiler: str) -> list[str]:
    """The project's own compiler, and then every GCC on PATH from the newest."""
    named = [path for folder in os.get_exec_path() for path in Path(folder).glob("g++*")]
    others = sorted(
        (path for path in named if re.fullmatch(r"g\+\+(-\d+)?", path.name)), key=numbers_in, reverse=True
    )
    by_file: dict[Path, str] = {}
    for path in [Path(project_compiler), *others]:
        by_file.setdefault(path.resolve(), str(path))
    return list(by_file.values())


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int, int]  # of nvcc: 13.2.78 is that of CUDA 13.2.1
    architectures: frozenset[int]

    @staticmethod
    def of(nvcc: Path) -> "Toolkit":
        banner = run(nvcc, "--version").stdout
        found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", banner)
        if not found:
            raise Unsuitable(f"does not run ({complaint(banner)})")
        known = re.findall(r"\bsm_(\d+)\b", run(nvcc, "--list-gpu-code").stdout)
        return Toolkit(nvcc, (int(found[1]), int(found[2]), int(found[3])), frozenset(map(int, known)))

    @property
    def release(self) -> str:
        return f"{self.version[0]}.{self.version[1]}"

    def miscompiles(self, architecture: int) -> bool:
        """CUDA 13.2.0 and 13.2.1 make wrong code for sm_120 and its family."""
        return (13, 2, 0) <= self.version < (13, 2, 86) and architecture // 10 == 12

    def choose_host_compiler(self, candidates: list[str], scratch: Path) -> str:
        """The first with which nvcc compiles and links PROBE."""
        failures = []
        for compiler in candidates:
            failure = self._probe(compiler, scratch)
            if failure is None:
                return compiler
            failures.append((compiler, failure))
        limits = [re.search(r"gcc versions later than (\d+)", failure) for _, failure in failures]
        # A compiler that nvcc accepted got further than one that it refused, so its error is the real one.
        for (compiler, failure), limit in zip(failures, limits, strict=True):
            if not limit and "unsupported clang" not in failure:
                raise Unsuitable(
                    f"cannot build a test program with {compiler} and cuBLAS ({complaint(failure)})"
                )
        newest = next((int(limit[1]) for limit in limits if limit), None)
        if newest is None:
            raise Unsuitable(f"does not accept {candidates[0]} as its host compiler: install g++")
        raise NoHostCompiler(
            f"needs GCC {newest} or older as its host compiler: install g++-{newest}", newest
        )

    def _probe(self, compiler: str, scratch: Path) -> str | None:
        """nvcc's output if it fails. A success takes seconds, and so is remembered in `scratch`."""
        state = repr((self.nvcc, self.version, compiler, run(compiler, "--version").stdout, PROBE))
        passed = scratch / f"passed-{hashlib.sha256(state.encode()).hexdigest()[:16]}"
        if passed.exists():
            return None
        scratch.mkdir(parents=True, exist_ok=True)
        source = scratch / "probe.cu"
        source.write_text(PROBE)
        flags = ("-std=c++20", "-shared", "-Xcompiler=-fPIC", "-lcublas")
        result = run(self.nvcc, "-ccbin", compiler, source, *flags, "-o", scratch / "probe.so", seconds=600)
        if result.returncode != 0:
            return result.stdout
        passed.touch()
        return None
