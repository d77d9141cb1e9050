"""What `make run` may install: NVIDIA's packages from PyPI, in the build folder, and Debian's packages."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Versions of NVIDIA's package cuda-toolkit, which pins its parts, in the order in which they are tried. The
# first is no newer than any driver that runs CUDA 13. The second is for newer compilers, C libraries and
# cards. CUDA 12 is of no use here: its package nvidia-cuda-nvcc-cu12 holds ptxas, but no nvcc.
PYPI_RELEASES = ("13.0.2", "13.3.1")
PYPI_CUDA = 13
PARTS = "nvcc,crt,nvvm,cccl,cudart,cublas,nvtx"


class InstallFailed(Exception):
    pass


def announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def succeeds(*command: str | Path, **variables: str) -> bool:
    """Shows the command's output on standard error, since CMake reads standard output."""
    return subprocess.run(command, stdout=sys.stderr, env=os.environ | variables).returncode == 0


def install_system_packages(group: str) -> bool:
    return succeeds("bash", Path(__file__).parents[1] / "install_packages.sh", group)


def fetched_nvcc(build: Path, release: str) -> Path:
    """Where fetch_toolkit() puts it. The file exists only if the whole toolkit does."""
    return build / "cuda-toolkit" / release / "bin/nvcc"


def python_with_pip(scratch: Path) -> Path:
    if importlib.util.find_spec("pip"):
        return Path(sys.executable)
    if not importlib.util.find_spec("ensurepip"):
        install_system_packages("python")
    if not succeeds(sys.executable, "-m", "venv", scratch / "venv"):
        raise InstallFailed("Python has neither pip nor venv: install python3-venv")
    return scratch / "venv/bin/python"


def fetch_toolkit(build: Path, release: str) -> None:
    toolkit = fetched_nvcc(build, release).parents[1]
    announce(f"Getting NVIDIA's CUDA {release} compiler and cuBLAS from PyPI: about 1 GB, in {toolkit}")
    scratch = toolkit.parent / "incomplete"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        pip = (python_with_pip(scratch), "-m", "pip", "install", f"cuda-toolkit[{PARTS}]=={release}")
        options = ("--target", scratch / "packages", "--only-binary=:all:", "--no-cache-dir", "--no-input")
        settings = {
            "TMPDIR": str(scratch),  # /tmp may be small, or in RAM.
            "PIP_USER": "0",
            "PIP_REQUIRE_VIRTUALENV": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
        }
        if not succeeds(*pip, *options, **settings):
            raise InstallFailed("pip failed: check the network, pip's settings and the free disk space")
        unpacked = scratch / f"packages/nvidia/cu{PYPI_CUDA}"
        add_linker_names(unpacked)
        shutil.rmtree(toolkit, ignore_errors=True)
        unpacked.rename(toolkit)
    except OSError as error:
        raise InstallFailed(str(error)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def add_linker_names(toolkit: Path) -> None:
    """Wheels hold no symbolic links, and nvcc and CMake look for lib64/ and for libNAME.so."""
    links = {f"lib/lib{name}.so": f"lib{name}.so.{PYPI_CUDA}" for name in ("cudart", "cublas", "cublasLt")}
    for link, target in {"lib64": "lib", **links}.items():
        if not (toolkit / link).exists():
            (toolkit / link).symlink_to(target)
