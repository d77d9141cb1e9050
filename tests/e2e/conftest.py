import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from agent import AGENT_SCRIPTS, AGENT_TEMPLATE, Agent
from checkpoint import Importer
from harness import ROOT, TIMEOUT, Server
from planning import hollow, machine, plan  # noqa: F401 (fixtures)
from pulling import checkpoint, hub, pull, repository  # noqa: F401 (fixtures)
from scripted import Scripted


@pytest.fixture(scope="session")
def moraine_binary():
    path = Path(os.environ.get("MORAINE_BIN", ROOT / "build" / "moraine")).resolve()
    assert path.is_file(), f"{path} is missing: run `make build`, or set MORAINE_BIN"
    return path


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """No test reads or writes the user's KV tier."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@contextmanager
def launcher(binary):
    """Yield launch(model, *arguments) -> Server. Every server must survive its tests and then exit with 0."""

    def stop(server):
        log = server.log()
        assert server.close() == 0, log

    with ExitStack() as servers:

        def launch(model, *arguments):
            server = Server(binary, model, *arguments)
            servers.callback(stop, server)
            server.wait_until_healthy()
            return server

        yield launch


@pytest.fixture
def serve(moraine_binary):
    """serve(model, *arguments) gives a healthy Server, which stops when the test ends."""
    with launcher(moraine_binary) as launch:
        yield launch


@pytest.fixture(scope="module")
def serve_for_module(moraine_binary):
    """The same, for servers that a module's tests share."""
    with launcher(moraine_binary) as launch:
        yield launch


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """A scripted model that reasons and calls tools."""
    return Scripted(tmp_path_factory.mktemp("agent"), AGENT_SCRIPTS, AGENT_TEMPLATE)


@pytest.fixture(scope="session")
def agent(moraine_binary, agent_model):
    """That model on a server which the tests of every protocol share."""
    with launcher(moraine_binary) as launch:
        yield Agent(launch(agent_model.path), agent_model)


@pytest.fixture(scope="session")
def moraine(moraine_binary):
    """moraine(*arguments, input=b"") runs the program to its end, with its output captured."""

    def run(*arguments, input=b"", **options):
        command = [moraine_binary, *arguments]
        return subprocess.run(command, input=input, capture_output=True, timeout=TIMEOUT, **options)

    return run


@pytest.fixture
def simulate(moraine_binary, monkeypatch):
    """simulate(faults) gives the program a simulated GPU, with the faults of docs/internals/simulator.md."""
    module = moraine_binary.with_name("libmoraine_cuda_simulated.so")
    if not module.exists():
        pytest.skip("the CUDA simulator is not built")
    monkeypatch.setenv("MORAINE_CUDA_MODULE", str(module))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda fault: monkeypatch.setenv("MORAINE_SIMULATED_FAULT", fault)


@pytest.fixture
def importer(moraine, tmp_path):
    return Importer(moraine, tmp_path)


@pytest.fixture(scope="module")
def real_server(serve_for_module, moraine_binary, tmp_path_factory):
    """Serves the published model that `make test-real` names, at BF16."""
    from huggingface_hub import snapshot_download

    name = os.environ["MORAINE_REAL_MODEL"]
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=patterns)
    path = tmp_path_factory.mktemp("real") / "model.gguf"
    subprocess.run([moraine_binary, "import", folder, path, "--type", "BF16"], check=True)
    yield serve_for_module(path, "--set=model.context=1024")
    path.unlink()
