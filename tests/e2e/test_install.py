"""`cmake --install` and the .deb, in folders of the test's own and with no need of root."""

import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT, TIMEOUT

MODULE = "libmoraine_cuda.so"
UNIT = "lib/systemd/system/moraine.service"


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def assert_answers(prefix, folder):
    command = [prefix / "bin/moraine", "run", prefix / "share/moraine/demo.gguf", "Good evening."]
    assert (
        len(output_of(*command, "--max-tokens=8", "--temperature=0", "--set=gpu.devices=none", cwd=folder))
        > 8
    )


@pytest.fixture(scope="module")
def build(moraine_binary):
    if not (moraine_binary.parent / "CPackConfig.cmake").exists():
        pytest.skip("the program is not in its build folder")
    return moraine_binary.parent


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "my café"
    output_of("cmake", "--install", build, "--prefix", folder)
    return folder


@pytest.fixture
def moved(prefix, tmp_path):
    return shutil.copytree(prefix, tmp_path / "moved")


def ask_for_a_gpu(program, **variables):
    model = ROOT / "tests/fixtures/models/gemma3-odd.gguf"
    command = [
        program,
        "run",
        model,
        "Hi",
        "--raw",
        "--max-tokens=1",
        "--set=gpu.devices=[0]",
        "--set=model.context=16",
    ]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | variables
    )


def test_a_moved_tree_answers_and_refers_neither_to_the_build_nor_to_nvidia(build, moved, tmp_path):
    assert_answers(moved, tmp_path)
    assert not re.search(r"PATH|libcu(da|blas)|libnv", output_of("readelf", "-d", moved / "bin/moraine"))
    assert (moved / "lib/moraine" / MODULE).exists() == (build / MODULE).exists()


def test_a_moved_tree_finds_its_module_through_a_link(build, moved, tmp_path):
    simulator = build / "libmoraine_cuda_simulated.so"
    if not simulator.exists():
        pytest.skip("the simulator is not built")
    (moved / "lib/moraine").mkdir(exist_ok=True)
    shutil.copy(simulator, moved / "lib/moraine" / MODULE)
    (tmp_path / "link").symlink_to(moved / "bin/moraine")
    result = ask_for_a_gpu(tmp_path / "link")
    assert (result.returncode, "simulated" in result.stderr) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("variable", "below"),
    [("CUDA_HOME", "lib64"), ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu99/lib")],
)
def test_cublas_is_looked_for_where_people_have_it(moved, tmp_path, variable, below):
    """The module is an empty library that needs a cuBLAS which no machine has."""
    cublas, module = tmp_path / below / "libcublas.so.99", moved / "lib/moraine" / MODULE
    for library, links in ((cublas, []), (module, ["-Wl,--no-as-needed", cublas])):
        library.parent.mkdir(parents=True, exist_ok=True)
        output_of("c++", "-shared", *links, "-xc++", os.devnull, f"-Wl,-soname,{library.name}", "-o", library)
    missing = ask_for_a_gpu(moved / "bin/moraine")
    assert missing.returncode == 3
    assert re.search(r"cuBLAS was not found .*CUDA 99.*LD_LIBRARY_PATH", missing.stderr)
    assert (
        "is not Moraine's CUDA module"
        in ask_for_a_gpu(moved / "bin/moraine", **{variable: str(tmp_path)}).stderr
    )


def test_systemd_accepts_the_unit(prefix):
    require("systemd-analyze")
    assert f'ExecStart="{prefix}/bin/moraine" serve' in (prefix / UNIT).read_text()
    result = subprocess.run(["systemd-analyze", "verify", prefix / UNIT], capture_output=True, text=True)
    assert (result.returncode, "moraine" in result.stderr) == (0, False), result.stderr


def test_the_deb_holds_the_tree_and_needs_no_nvidia_package(build, prefix, tmp_path):
    require("dpkg-shlibdeps")
    output_of("cpack", "--config", build / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    [package] = tmp_path.glob("moraine_*.deb")
    depends = output_of("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("libc6", "libtbb", "liburing", "libhwloc"))
    assert not re.search("cuda|cublas|nvidia", depends)
    hardware = r"needs driver 5\d\d or later, and cuBLAS 1\d" if (build / MODULE).exists() else "CPU alone\\."
    assert re.search(hardware, output_of("dpkg-deb", "--field", package, "Description"))

    for mode, owner, *_ in map(str.split, output_of("dpkg-deb", "--contents", package).splitlines()):
        assert (mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--"), owner) == (True, "root/root")
    root = tmp_path / "root"
    output_of("dpkg-deb", "--raw-extract", package, root)

    def files(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    assert files(root / "usr") ^ files(prefix) == {
        "share/doc/moraine/copyright",
        "share/zsh/vendor-completions/_moraine",
        "share/zsh/site-functions/_moraine",
    }
    assert {UNIT, "share/doc/moraine/docs/README.md", "share/moraine/examples/server.toml"} < files(prefix)
    assert files(root / "usr/share/doc/moraine/licenses") == {"libjs-marked", "node-dompurify"}
    assert 'ExecStart="/usr/bin/moraine"' in (root / "usr" / UNIT).read_text()
    assert_answers(root / "usr", tmp_path)
    settings = root / (root / "DEBIAN/conffiles").read_text().strip("/\n")
    demo = root / re.search(r'path = "/(.*)"', settings.read_text())[1]
    output_of(root / "usr/bin/moraine", "plan", demo, "--config", settings, "--set=gpu.devices=none")
