"""The last step of `make run`, with a stand-in for the program."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/run.sh"
PROGRAM = """#!/bin/bash
[[ $1 != pull ]] || {{ echo chat.gguf; exit {pull}; }}
model=${{*: -2:1}} device=GPU
[[ $* != *gpu.devices=none* ]] || device=CPU
[[ $model != bad.gguf ]] || exit 2
[[ $model != huge.gguf ]] || {{ echo "does not fit" >&2; exit 3; }}
[[ "$device $*" != GPU*odd.gguf* ]] || {{ echo "GPU 0 fails its self-test" >&2; exit 3; }}
[[ $device == CPU || {card} == 0 ]] || {{ echo "the driver is too old" >&2; exit {card}; }}
echo "$device $model ${{*: -1}}"
"""


@pytest.fixture
def run(tmp_path):
    """`card` and `pull` are the statuses with which opening the card and downloading end."""

    def start(model="", card=0, pull=0):
        (tmp_path / "moraine").write_text(PROGRAM.format(card=card, pull=pull))
        (tmp_path / "moraine").chmod(0o755)
        result = subprocess.run(["bash", SCRIPT, tmp_path, model, "-$a 'b'"], capture_output=True, text=True)
        return result.returncode, result.stdout, result.stderr

    return start


def test_a_card_that_works_is_used(run):
    assert run() == (0, "GPU chat.gguf -$a 'b'\n", "")


def test_offline_the_demonstration_answers(run):
    status, answer, log = run(pull=1)
    assert (status, answer, "Jane Austen" in log) == (0, "GPU models/demo.gguf -$a 'b'\n", True)


def test_a_card_that_is_wrong_only_in_this_models_types_gives_way_to_the_cpu(run):
    status, answer, log = run("odd.gguf")
    assert (status, answer, "Answering on the CPU" in log) == (0, "CPU odd.gguf -$a 'b'\n", True)


@pytest.mark.parametrize("card", [1, 3, 139])
def test_a_card_that_fails_leaves_its_reason_and_the_cpu_answers(run, card):
    status, answer, log = run("mine.gguf", card=card)
    assert (status, answer) == (0, "CPU mine.gguf -$a 'b'\n")
    assert log.index("the driver is too old") < log.index("Answering on the CPU")


def test_what_the_set_up_found_is_said_next_to_the_answer(run, tmp_path):
    (tmp_path / "no-cuda-module.txt").write_text("update the driver\n")
    status, answer, log = run(card=3)
    assert (status, answer) == (0, "CPU chat.gguf -$a 'b'\n")
    assert log.index("update the driver") < log.index("Answering on the CPU")


def test_a_fault_of_the_model_is_not_blamed_on_the_card(run):
    assert run("huge.gguf") == (3, "", "does not fit\n")
    assert run("bad.gguf", card=3) == (2, "", "")
