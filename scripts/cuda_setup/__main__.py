"""Prints the choice as one JSON object. `problem` is empty if the module can be built."""

import argparse
import json
import shutil
from pathlib import Path

from cuda_setup.choice import Chooser, NoToolkit, Request
from cuda_setup.driver import OLDEST_DRIVER


def parse_request() -> Request:
    parser = argparse.ArgumentParser(prog="cuda_setup", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the build folder")
    parser.add_argument("--project-compiler", required=True, help="CMAKE_CXX_COMPILER")
    parser.add_argument("--nvcc", default="", help="the only nvcc to try")
    parser.add_argument("--host-compiler", default="", help="the only host compiler to try")
    parser.add_argument("--architectures", default="", help="CMAKE_CUDA_ARCHITECTURES, with commas")
    parser.add_argument("--release-driver", type=int, help="build a release that runs on this driver")
    parser.add_argument("--install", action="store_true", help="install what this machine's card needs")
    given = parser.parse_args()
    return Request(
        build=given.build.absolute(),
        project_compiler=given.project_compiler,
        nvcc=Path(shutil.which(given.nvcc) or given.nvcc) if given.nvcc else None,
        host_compiler=shutil.which(given.host_compiler) or given.host_compiler or None,
        architectures=tuple(filter(None, given.architectures.split(","))),
        release_driver=given.release_driver,
        may_install=given.install,
    )


def decide(request: Request) -> dict[str, object]:
    try:
        choice = Chooser(request).choose()
    except NoToolkit as failure:
        return {"problem": str(failure), "has_card": failure.has_card, "has_nvcc": failure.has_nvcc}
    cuda = choice.toolkit.version[0]
    driver = (
        f"driver {OLDEST_DRIVER[cuda]} or later" if cuda in OLDEST_DRIVER else f"a driver for CUDA {cuda}"
    )
    return {
        "problem": "",
        "nvcc": str(choice.toolkit.nvcc),
        "version": ".".join(map(str, choice.toolkit.version)),
        "host_compiler": choice.host_compiler,
        "architectures": ";".join(choice.architectures),
        "is_fetched": choice.toolkit.nvcc.is_relative_to(request.build),
        "needs": f"{driver}, and cuBLAS {cuda}",
        "warning": "\n".join(choice.warnings),
    }


if __name__ == "__main__":
    print(json.dumps(decide(parse_request())))
