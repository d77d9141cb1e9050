"""The choice of a CUDA toolkit, on machines made of stand-in programs. Nothing is downloaded or installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cuda_setup import driver, install, toolkit
from cuda_setup.__main__ import decide
from cuda_setup.choice import Request

ROOT = Path(__file__).parents[2]
REAL_PATH = os.environ["PATH"]
UP_TO_HOPPER = "50 70 75 80 86 89 90"
UP_TO_BLACKWELL = "75 80 86 89 90 100 120 121"


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def nvcc_script(version, newest_gcc=15, failure=""):
    """Its host compilers are stand-ins that print their major version."""
    known = UP_TO_HOPPER if tuple(map(int, version.split("."))) < (12, 8) else UP_TO_BLACKWELL
    return f"""
case $1 in
  --version) echo "Cuda compilation tools, release {version.rpartition(".")[0]}, V{version}" ;;
  --list-gpu-code) printf 'sm_%s\\n' {known} ;;
  -ccbin)
    [ "$("$2")" -le {newest_gcc} ] || {{ echo "#error -- gcc versions later than {newest_gcc}"; exit 1; }}
    [ -z "{failure}" ] || {{ echo "{failure}"; exit 1; }} ;;
esac"""


class Machine:
    """Starts with GCC 14, and nothing of NVIDIA's."""

    def __init__(self, root, monkeypatch):
        self.root, self.build = root, root / "my build"
        self.apt, self.apt_works = [], True
        self.compiler = program(root / "bin/c++", "echo 14")
        self.on_pypi("13.0.2", nvcc_script("13.0.88"))
        self.on_pypi("13.3.1", nvcc_script("13.3.73"))
        python = program(
            root / "python",
            f"""PATH="{REAL_PATH}"; release=${{4##*==}}; echo "$release" >> "{root}/downloads"
cp -r "{root}/pypi/$release" "$6" """,
        )
        monkeypatch.setenv("PATH", str(root / "bin"))
        for name in ("CUDA_HOME", "CUDA_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(toolkit, "SYSTEM_ROOT", root)
        monkeypatch.setattr(driver, "PCI_DEVICES", root / "pci")
        monkeypatch.setattr(driver, "WSL_PROGRAMS", str(root / "wsl"))
        monkeypatch.setattr(install, "python_with_pip", lambda _: python)
        monkeypatch.setattr(install, "install_system_packages", self._apt_install)

    def _apt_install(self, package):
        self.apt.append(package)
        if self.apt_works:
            program(self.root / "bin" / package, f"echo {package.removeprefix('g++-')}")
        return self.apt_works

    def on_pypi(self, release, script):
        folder = self.root / "pypi" / release / "nvidia/cu13"
        program(folder / "bin/nvcc", script)
        program(folder / "lib/libcublas.so.13", "")

    def add_driver(self, version, *cards, banner="", folder="bin"):
        program(
            self.root / folder / "nvidia-smi",
            f"""case $1 in
  --query-gpu=driver_version) echo {version} ;;
  --query-gpu=compute_cap) printf '%s\\n' {" ".join(cards)} ;;
  "") echo "{banner}" ;;
esac""",
        )

    def add_nvcc(self, version, folder="usr/local/cuda/bin", **traits):
        return str(program(self.root / folder / "nvcc", nvcc_script(version, **traits)))

    @property
    def downloads(self):
        log = self.root / "downloads"
        return log.read_text().split() if log.exists() else []

    def make_build(self, **options):
        return decide(Request(self.build, str(self.compiler), **options))

    def make_run(self, **options):
        return self.make_build(may_install=True, **options)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_a_machine_with_no_card_gets_nothing(machine):
    answer = machine.make_run()
    assert (answer["has_card"], answer["has_nvcc"], machine.downloads) == (False, False, [])


def test_with_no_card_in_sight_ampere_gets_its_own_code(machine):
    machine.add_nvcc("12.0.140", newest_gcc=14)
    assert machine.make_build()["architectures"] == "75-virtual;80-real;90"


@pytest.mark.parametrize("folder", ["bin", "wsl"])
def test_a_driver_with_no_toolkit_gets_one_from_pypi_once_and_only_from_make_run(machine, folder):
    machine.add_driver("580.65.06", "8.6", "12.0", "8.6", "6.1", folder=folder)
    assert ("`make run`" in machine.make_build()["problem"], machine.downloads) == (True, [])
    answer = machine.make_run()
    assert (answer["problem"], answer["architectures"], answer["is_fetched"]) == ("", "86;120", True)
    assert (Path(answer["nvcc"]).parents[1] / "lib64/libcublas.so").is_file()
    assert machine.make_run() == machine.make_build() == answer
    assert machine.downloads == ["13.0.2"]
    assert os.listdir(machine.build / "cuda-toolkit") == ["13.0.2"]


def test_an_installed_toolkit_that_suits_is_used(machine):
    machine.add_driver("590.44.01", "8.9")
    nvcc = machine.add_nvcc("13.2.78", folder="bin")
    assert (machine.make_run()["nvcc"], machine.downloads, machine.apt) == (nvcc, [], [])


@pytest.mark.parametrize(
    ("version", "traits", "words"),
    [
        ("11.8.89", {}, "12.0 or later"),
        ("13.2.51", {}, "wrong code for sm_120"),
        ("13.2.78", {}, "wrong code for sm_120"),
        ("13.0.88", {"failure": "fatal error: cublas_v2.h: No such file"}, "cublas_v2.h"),
        ("14.0.1", {}, "a newer driver"),
    ],
)
def test_a_toolkit_that_does_not_suit_is_named_and_replaced(machine, version, traits, words):
    machine.add_driver("595.45.04", "12.0")
    nvcc = machine.add_nvcc(version, **traits)
    assert nvcc in machine.make_build()["problem"]
    assert words in machine.make_build()["problem"]
    assert machine.make_run()["version"] == "13.0.88"


def test_a_toolkit_older_than_the_card_is_the_last_resort(machine):
    machine.add_nvcc("12.0.140")
    machine.add_driver("570.133.07", "12.0")
    answer = machine.make_run()
    assert (answer["architectures"], "sm_120" in answer["warning"]) == ("90-virtual", True)
    machine.add_driver("580.65.06", "12.0")
    assert machine.make_run()["architectures"] == "120"


def test_a_cuda_12_driver_is_told_what_to_install_and_then_finds_it(machine):
    machine.add_driver("550.54.14", "8.9")
    machine.add_nvcc("13.0.88")
    answer = machine.make_run()
    assert (answer["has_card"], machine.downloads) == (True, [])
    for words in ("needs driver 580, not 550.54.14", "update the driver", "CUDA Toolkit 12"):
        assert words in answer["problem"]
    machine.add_nvcc("12.9.86", folder="usr/local/cuda-12.9/bin")
    assert machine.make_run()["version"] == "12.9.86"


def test_forward_compatibility_libraries_count(machine):
    machine.add_driver("535.183.01", "9.0", banner="| Driver Version: 535.183.01   CUDA Version: 13.0 |")
    assert machine.make_run()["version"] == "13.0.88"


def test_named_architectures_are_for_another_machine_except_in_make_run(machine):
    machine.add_driver("550.54.14", "6.1")
    machine.add_nvcc("13.0.88")
    assert machine.make_build(architectures=("90a", "80-real"))["architectures"] == "90a;80-real"
    assert "sm_70" in machine.make_build(architectures=("70",))["problem"]
    assert "6.1" in machine.make_run(architectures=("90",))["problem"]


def test_a_card_without_a_working_driver_is_told_so(machine):
    for name, text in {"vendor": "0x10de\n", "class": "0x030000\n"}.items():
        (machine.root / "pci/card").mkdir(parents=True, exist_ok=True)
        (machine.root / "pci/card" / name).write_text(text)
    answer = machine.make_run()
    assert (answer["has_card"], "install NVIDIA's driver, 580" in answer["problem"]) == (True, True)
    program(machine.root / "bin/nvidia-smi", "echo 'NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch): reboot" in machine.make_run()["problem"]
    assert machine.downloads == []


def test_the_newest_host_compiler_that_nvcc_accepts_is_taken(machine):
    machine.add_nvcc("12.4.131", newest_gcc=13)
    for version in (9, 12, 13, 15):
        program(machine.root / f"bin/g++-{version}", f"echo {version}")
    assert Path(machine.make_build()["host_compiler"]).name == "g++-13"
    assert "install g++-13" in machine.make_build(host_compiler=str(machine.compiler))["problem"]


def test_make_run_installs_a_host_compiler(machine):
    machine.add_driver("535.183.01", "8.6")
    machine.add_nvcc("12.0.140", newest_gcc=12)
    assert ("install g++-12" in machine.make_build()["problem"], machine.apt) == (True, [])
    assert (Path(machine.make_run()["host_compiler"]).name, machine.apt) == ("g++-12", ["g++-12"])


def test_pypi_stands_in_for_a_host_compiler_that_cannot_be_installed(machine):
    machine.add_driver("580.65.06", "8.6")
    machine.add_nvcc("12.0.140", newest_gcc=12)
    machine.apt_works = False
    assert machine.make_run()["version"] == "13.0.88"


def test_a_newer_release_is_tried_where_the_first_cannot_compile(machine):
    machine.add_driver("580.65.06", "8.6")
    machine.on_pypi("13.0.2", nvcc_script("13.0.88", failure="error: exception specification of rsqrt"))
    assert machine.make_run()["version"] == machine.make_run()["version"] == "13.3.73"
    assert machine.downloads == ["13.0.2", "13.3.1"]


def test_a_failed_download_is_explained_and_leaves_nothing(machine):
    machine.add_driver("580.65.06", "8.6")
    shutil.rmtree(machine.root / "pypi")
    assert "could not be had from PyPI" in machine.make_run()["problem"]
    assert os.listdir(machine.build / "cuda-toolkit") == []


def test_a_named_nvcc_is_never_replaced(machine):
    machine.add_driver("580.65.06", "8.6")
    machine.add_nvcc("13.0.88")
    assert "does not run" in machine.make_run(nvcc=machine.root / "absent")["problem"]
    assert machine.downloads == []


def test_a_release_keeps_to_its_driver_floor(machine):
    machine.add_nvcc("13.0.88")
    assert machine.make_build(release_driver=580)["needs"] == "driver 580 or later, and cuBLAS 13"
    assert (
        "needs driver 580, and the release must run on 535"
        in machine.make_build(release_driver=535)["problem"]
    )
    machine.add_nvcc("12.4.131", folder="usr/local/cuda-12.4/bin")
    assert "sm_100 and sm_120" in machine.make_build(release_driver=535)["warning"]
    machine.add_nvcc("12.8.93", folder="usr/local/cuda-12.8/bin")
    answer = machine.make_build(release_driver=535)
    assert (answer["needs"], answer["warning"]) == ("driver 535 or later, and cuBLAS 12", "")
    assert answer["architectures"] == "75-real;80-real;86-real;89-real;90;100-real;120-real"


def test_cmake_warns_of_a_dropped_module_and_leaves_the_reason(machine):
    machine.add_driver("580.65.06", "8.6")
    (machine.root / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(p NONE)\nset(MORAINE_OLDEST_DRIVER 580)\n"
        f'include("{ROOT}/cuda/toolkit.cmake")\n'
    )
    old = machine.add_nvcc("11.8.89")

    def configure(*options):
        command = ["cmake", "-S", machine.root, "-B", machine.build, f"-DCMAKE_CUDA_COMPILER={old}", *options]
        path = {"PATH": f"{machine.root / 'bin'}:{REAL_PATH}"}
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | path)

    result = configure("-DMORAINE_CUDA=AUTO", "-DMORAINE_SET_UP_GPU=ON")
    assert (result.returncode, "CMake Warning" in result.stderr, "11.8" in result.stderr) == (0, True, True)
    assert "12.0 or later" in (machine.build / "no-cuda-module.txt").read_text()
    assert "MORAINE_SET_UP_GPU" not in (machine.build / "CMakeCache.txt").read_text()
    for option in ("-DMORAINE_CUDA=ON", "-DMORAINE_RELEASE=ON"):
        result = configure("-DMORAINE_CUDA=AUTO", option)
        assert (result.returncode, "12.0 or later" in result.stderr) == (1, True)
    assert configure("-DMORAINE_CUDA=OFF").returncode == 0
    assert not (machine.build / "no-cuda-module.txt").exists()
