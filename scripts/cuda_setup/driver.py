"""This machine's NVIDIA driver and cards, as nvidia-smi reports them."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from cuda_setup.programs import complaint, run

PCI_DEVICES = Path("/sys/bus/pci/devices")
WSL_PROGRAMS = "/usr/lib/wsl/lib"

# For each major version of CUDA, the oldest driver that Moraine supports. A driver runs the machine code of
# every minor version, including those that are newer than itself.
OLDEST_DRIVER = {12: 535, 13: 580}


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: int  # the newest major version that it runs
    cards: tuple[int, ...]  # compute capabilities, such as 86; empty if the driver is too old to tell


class BrokenDriver(Exception):
    """The machine has an NVIDIA card, and no driver that works. The text gives the fix."""


def has_card() -> bool:
    def is_card(device: Path) -> bool:
        try:
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        except OSError:
            return False
        return vendor == "0x10de" and kind.startswith("0x03")  # PCI class 03 is a display controller.

    return any(map(is_card, PCI_DEVICES.glob("*")))


def find_driver() -> Driver | None:
    """None on a machine with nothing of NVIDIA's."""
    smi = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_PROGRAMS)
    if not smi:
        if not has_card():
            return None
        raise BrokenDriver(
            "this machine has an NVIDIA card, but nvidia-smi was not found: install NVIDIA's driver, "
            f"{max(OLDEST_DRIVER.values())} or later, or start the container with its GPUs"
        )

    # One field at a time, because a driver refuses the whole of a query that has a field which it lacks.
    def query(field: str) -> str:
        return run(smi, f"--query-gpu={field}", "--format=csv,noheader").stdout

    answer = query("driver_version")
    version = re.search(r"^(\d{3,})\.[\d.]+$", answer, re.MULTILINE)
    if not version:
        raise BrokenDriver(
            f"nvidia-smi fails ({complaint(answer)}): reboot if the driver was just updated, and otherwise "
            f"install NVIDIA's driver, {max(OLDEST_DRIVER.values())} or later"
        )
    supported = [cuda for cuda, oldest in OLDEST_DRIVER.items() if int(version[1]) >= oldest]
    # With NVIDIA's forward-compatibility libraries, as in its containers, an old driver runs a newer CUDA.
    supported += map(int, re.findall(r"CUDA (?:UMD )?Version *: *(\d+)", run(smi).stdout))
    cards = {int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", query("compute_cap"))}
    return Driver(version[0], max(supported, default=0), tuple(sorted(cards)))
