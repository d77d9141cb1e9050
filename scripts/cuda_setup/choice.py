"""The choice among toolkits, or the reasons why none will do."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from cuda_setup import install
from cuda_setup.driver import OLDEST_DRIVER, BrokenDriver, Driver, find_driver
from cuda_setup.toolkit import NoHostCompiler, Toolkit, Unsuitable, host_compilers, installed_compilers

OLDEST_CARD = 75
RELEASE_CARDS = (75, 80, 86, 89, 90, 100, 120)
# With no card in sight. sm_80's code also runs on sm_86 and sm_89, which Turing's PTX would leave without
# cp.async; the driver compiles one of the two PTX versions for the remaining cards.
ANY_CARD = ["75-virtual", "80-real", "90"]


@dataclass(frozen=True)
class Request:
    build: Path
    project_compiler: str
    nvcc: Path | None = None  # Each of these three, if given, is the only one that is tried.
    host_compiler: str | None = None
    architectures: tuple[str, ...] = ()
    release_driver: int | None = None  # for a release build: the oldest driver on which it must run
    may_install: bool = False  # as `make run` asks, which also means that the build is for this machine


@dataclass
class Choice:
    toolkit: Toolkit
    host_compiler: str
    architectures: list[str]
    warnings: list[str] = field(default_factory=list)


class NoToolkit(Exception):
    """The text gives the causes and the fix."""

    def __init__(self, text: str, *, has_card: bool, has_nvcc: bool = False) -> None:
        super().__init__(text)
        self.has_card = has_card
        self.has_nvcc = has_nvcc


class UnknownCard(Unsuitable):
    """The toolkit is older than a card. It is a last resort, since the driver can compile its PTX."""


def number_of(architecture: str) -> int | None:
    """90 for 90, 90a and 90-real. None for CMake's words, such as `native`."""
    found = re.match(r"\d+", architecture)
    return int(found[0]) if found else None


class Chooser:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.driver: Driver | None = None
        self.driver_fault = ""
        self.rejected: dict[Path, Unsuitable] = {}
        self.install_fault = ""

    def choose(self) -> Choice:
        request = self.request
        if request.may_install or not (request.architectures or request.release_driver):
            self._look_at_machine()
        choice = self._first_suitable()
        if not choice and request.may_install and self.driver:
            choice = self._with_older_gcc() or self._from_pypi(self.driver)
        choice = choice or self._first_suitable(ptx_will_do=True)
        if not choice:
            has_card = bool(self.driver or self.driver_fault)
            raise NoToolkit(self._explain(), has_card=has_card, has_nvcc=bool(self.rejected))
        if self.driver_fault:
            choice.warnings.append(self.driver_fault)
        return choice

    def _look_at_machine(self) -> None:
        try:
            self.driver = find_driver()
        except BrokenDriver as fault:
            self.driver_fault = str(fault)
        if self.driver and self.driver.cards and not self._usable_cards():
            best = max(self.driver.cards) / 10
            raise NoToolkit(
                f"the card has compute capability {best}, and Moraine needs {OLDEST_CARD / 10} or later: "
                "a GeForce GTX 16 or RTX, a T4, or anything newer",
                has_card=True,
            )

    def _usable_cards(self) -> list[int]:
        return [card for card in self.driver.cards if card >= OLDEST_CARD] if self.driver else []

    def _candidates(self) -> list[Path]:
        if self.request.nvcc:
            return [self.request.nvcc]
        # One that was fetched comes first, so that `make build` keeps the choice of `make run`.
        fetched = [install.fetched_nvcc(self.request.build, release) for release in install.PYPI_RELEASES]
        return [nvcc for nvcc in fetched if nvcc.exists()] + installed_compilers()

    def _first_suitable(self, *, ptx_will_do: bool = False) -> Choice | None:
        for nvcc in self._candidates():
            earlier = self.rejected.get(nvcc)
            if ptx_will_do and not isinstance(earlier, UnknownCard):
                continue
            if choice := self._try(nvcc, ptx_will_do=ptx_will_do):
                return choice
        return None

    def _try(self, nvcc: Path, *, ptx_will_do: bool = False) -> Choice | None:
        request = self.request
        try:
            toolkit = Toolkit.of(nvcc)
            self._check_version(toolkit)
            architectures, warnings = self._architectures(toolkit, ptx_will_do)
            for number in filter(None, map(number_of, architectures)):
                if toolkit.miscompiles(number):
                    raise Unsuitable(f"is of CUDA 13.2.0 or 13.2.1, which make wrong code for sm_{number}")
                if number not in toolkit.architectures:
                    raise Unsuitable(f"is of CUDA {toolkit.release}, which does not know sm_{number}")
            compilers = (
                [request.host_compiler] if request.host_compiler else host_compilers(request.project_compiler)
            )
            compiler = toolkit.choose_host_compiler(compilers, request.build / "cuda-probe")
        except Unsuitable as reason:
            self.rejected[nvcc] = reason
            return None
        return Choice(toolkit, compiler, architectures, warnings)

    def _check_version(self, toolkit: Toolkit) -> None:
        cuda = toolkit.version[0]
        if cuda < min(OLDEST_DRIVER):
            raise Unsuitable(
                f"is of CUDA {toolkit.release}, and Moraine needs {min(OLDEST_DRIVER)}.0 or later"
            )
        needs = f"driver {OLDEST_DRIVER[cuda]}" if cuda in OLDEST_DRIVER else "a newer driver"
        if self.driver and self.driver.cuda < cuda:
            raise Unsuitable(f"is of CUDA {toolkit.release}, which needs {needs}, not {self.driver.version}")
        promised = self.request.release_driver
        if promised and OLDEST_DRIVER.get(cuda, promised + 1) > promised:
            raise Unsuitable(
                f"is of CUDA {toolkit.release}, which needs {needs}, and the release must run on {promised}"
            )

    def _architectures(self, toolkit: Toolkit, ptx_will_do: bool) -> tuple[list[str], list[str]]:
        """CMAKE_CUDA_ARCHITECTURES, and warnings about the cards that get no machine code."""
        if self.request.architectures and not self.request.release_driver:
            return list(self.request.architectures), []
        cards = RELEASE_CARDS if self.request.release_driver else self._usable_cards()
        if not cards:
            return ANY_CARD, []
        known = [card for card in cards if card in toolkit.architectures]
        unknown = [card for card in cards if card not in known]
        names = " and ".join(f"sm_{card}" for card in unknown)
        warning = (
            f"CUDA {toolkit.release} does not know {names}, so the driver must compile PTX at the first start"
        )
        warnings = [warning] if unknown else []
        if self.request.release_driver:
            # Hopper's PTX serves any later card.
            return [f"{card}" if card == 90 else f"{card}-real" for card in known], warnings
        if unknown and not ptx_will_do:
            raise UnknownCard(f"is of CUDA {toolkit.release}, which does not know {names}")
        nearest = {
            max((each for each in toolkit.architectures if each < card), default=card) for card in unknown
        }
        return [*map(str, known), *(f"{each}-virtual" for each in sorted(nearest - set(known)))], warnings

    def _with_older_gcc(self) -> Choice | None:
        if self.request.host_compiler:
            return None
        for nvcc, reason in list(self.rejected.items()):
            if isinstance(reason, NoHostCompiler):
                install.announce(f"{nvcc} {reason}")
                install.install_system_packages(f"g++-{reason.newest_gcc}")
                if choice := self._try(nvcc):
                    return choice
        return None

    def _from_pypi(self, driver: Driver) -> Choice | None:
        if self.request.nvcc or driver.cuda < install.PYPI_CUDA:
            return None
        for release in install.PYPI_RELEASES:
            nvcc = install.fetched_nvcc(self.request.build, release)
            if nvcc.exists():
                continue  # It has been tried.
            try:
                install.fetch_toolkit(self.request.build, release)
            except install.InstallFailed as fault:
                self.install_fault = f"CUDA {release} could not be had from PyPI ({fault})"
                return None
            if choice := self._try(nvcc) or self._with_older_gcc():
                return choice
        return None

    def _explain(self) -> str:
        causes = [f"{nvcc} {reason}" for nvcc, reason in self.rejected.items()] or ["nvcc was not found"]
        return "\n".join(filter(None, [*causes, self.install_fault, self.driver_fault or self._advice()]))

    def _advice(self) -> str:
        request, driver = self.request, self.driver
        pypi_driver = OLDEST_DRIVER[install.PYPI_CUDA]
        if request.nvcc:
            return "name another nvcc, or none: -UCMAKE_CUDA_COMPILER forgets the one that was named"
        if request.release_driver and request.release_driver < pypi_driver:
            return f"install the CUDA Toolkit 12.8, or give up older drivers: make deb DRIVER={pypi_driver}"
        if driver and driver.cuda < install.PYPI_CUDA:
            advice = (
                f"driver {driver.version} is too old for the nvcc on PyPI: "
                f"update the driver to {pypi_driver} or later, and `make run` does the rest"
            )
            if driver.cuda >= min(OLDEST_DRIVER):
                advice += "\nor install the CUDA Toolkit 12, from NVIDIA or as Ubuntu's nvidia-cuda-toolkit"
            return advice
        if driver and not request.may_install:
            return "`make run` gets NVIDIA's compiler and cuBLAS from PyPI; or install the CUDA Toolkit"
        return f"install the CUDA Toolkit{f' {install.PYPI_CUDA}' if driver else ''}, with cuBLAS"
