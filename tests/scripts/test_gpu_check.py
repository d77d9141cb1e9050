"""gpu_check.sh from the packed bundle, on the simulator. `make test-bundle` runs this."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TIMEOUT, wait_for

ARCHIVE = os.environ.get("MORAINE_BUNDLE")
if not ARCHIVE:
    pytest.skip("MORAINE_BUNDLE names no bundle: see `make test-bundle`", allow_module_level=True)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a host")
    subprocess.run(["tar", "-xf", ARCHIVE, "-C", folder], check=True)
    return folder / "gpu-bundle" / "gpu_check.sh"


@pytest.fixture
def start(script, tmp_path):
    """start(*arguments, **environment) gives the running script, whose results go to tmp_path."""

    def run(*arguments, **environment):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # a Python that has numpy
        environment = os.environ | {"OUT": str(tmp_path), "PATH": path} | environment
        return subprocess.Popen([script, *arguments], env=environment, stdout=subprocess.DEVNULL)

    return run


def summary_in(folder):
    assert sorted(path.name for path in folder.iterdir()) == ["log.txt", "summary.txt"]
    return (folder / "summary.txt").read_text()


@pytest.mark.parametrize(
    ("parts", "figures"),
    [
        ([], ["agrees with the CPU", "8.0 B of VRAM (planned 8)", "oracle cache", "decode 2"]),
        (
            ["oracle", "families", "sanitizer"],
            ["oracle kv-on-disk", "oracle newer-cache", "encoders", "racecheck self-test", "memcheck Queue"],
        ),
        (
            ["speed", "giants", "kernels"],
            ["bench a quarter, local", "bench half of the KV in RAM", "policy_step"],
        ),
    ],
    ids=["first", "checks", "speeds"],
)
def test_every_part_passes(start, tmp_path, parts, figures):
    status = start("--simulated", *parts).wait(540 * max(len(parts), 1))
    summary = summary_in(tmp_path)
    assert status == 0, summary
    for text in ["SIMULATED", "PASSED", *figures]:
        assert text in summary


@pytest.mark.parametrize(("fault", "cause"), [("no_waiting", "kernel overlap"), ("wsl", "unpinned experts")])
def test_a_step_that_succeeds_by_falling_back_fails(start, tmp_path, fault, cause):
    with start("--simulated", "giants", MORAINE_SIMULATED_FAULT=fault) as run:
        wait_for(lambda: "fell back" in "".join(map(Path.read_text, tmp_path.glob("summary.txt"))), "a step")
        run.terminate()
    assert run.returncode == 1
    assert cause in summary_in(tmp_path)


def test_steps_that_get_no_turn_are_failures(start, tmp_path):
    assert (
        start("--simulated", MORAINE_CHECK_SECONDS="10", MORAINE_SIMULATED_FAULT="hangs=Embed").wait(60) == 1
    )
    summary = summary_in(tmp_path)
    assert "NOT RUN" in summary
    assert "FAILED" in summary.splitlines()[-1]


@pytest.mark.parametrize(
    ("cut", "said"), [(signal.SIGTERM, "cut off during doctor"), (signal.SIGKILL, "UNFINISHED: in doctor")]
)
def test_a_run_that_is_cut_off_leaves_its_summary_and_log(start, tmp_path, cut, said):
    with start("--simulated") as run:
        wait_for(
            lambda: "=== doctor" in "".join(map(Path.read_text, tmp_path.glob("log.txt"))), "the second step"
        )
        run.send_signal(cut)
    summary = summary_in(tmp_path)
    assert "open the GPU" in summary
    assert said in summary.splitlines()[-1]


def test_with_no_gpu_it_fails_at_once_and_says_why(start, tmp_path):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a GPU")
    assert start().wait(TIMEOUT) == 1
    assert "there is no NVIDIA GPU" in summary_in(tmp_path)
