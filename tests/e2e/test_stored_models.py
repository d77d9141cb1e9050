"""`moraine list` and `remove`, and the names that they give models, in caches that the tests make."""

import fcntl
import json
import os
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from answers import answer, assert_equal, prompt_of
from checkpoint import Checkpoint
from harness import MODELS
from mock_hub import Hub, sha256

CPU = "--set=gpu.devices=none"
PROMPT = ("A prompt that is long enough to fill a block. " * 3, "--raw", "--max-tokens=1", CPU)
LLAMA, QWEN, MIXTRAL = ((MODELS / f"{name}.gguf").read_bytes() for name in ("llama", "qwen3", "mixtral"))
SHARDS = {
    f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf": (MODELS / f"qwen3moe-split-0000{n}-of-00003.gguf").read_bytes()
    for n in (1, 2, 3)
}
MAIN, OLD = "a" * 40, "b" * 40


class Store:
    """A home folder with a Hugging Face cache, and a hub that no test but those that pull may ask."""

    def __init__(self, moraine, home, hub):
        self.moraine, self.home, self.hub = moraine, home, hub
        self.root = home / "hf" / "hub"
        self.kv = home / "cache" / "moraine" / "kv"

    def folder(self, repository):
        return self.root / f"models--{repository.replace('/', '--')}"

    def blob(self, repository, name, data):
        path = self.folder(repository) / "blobs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def link(self, repository, name, target, commit=MAIN):
        path = self.folder(repository) / "snapshots" / commit / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))
        if commit == MAIN:
            (self.folder(repository) / "refs").mkdir(exist_ok=True)
            (self.folder(repository) / "refs" / "main").write_text(MAIN)
        return path

    def add(self, repository, files, commit=MAIN):
        return [
            self.link(repository, name, self.blob(repository, sha256(data), data), commit)
            for name, data in files.items()
        ]

    def listed(self, kind="models"):
        return {
            each["name"]: each for each in json.loads(self.moraine("list", "--json", check=True).stdout)[kind]
        }

    def remove(self, *names, status=0):
        before = self.contents()
        result = self.moraine("remove", *names)
        assert result.returncode == status, result.stderr
        assert status == 0 or self.contents() == before
        return (result.stdout + result.stderr).decode()

    def contents(self):
        """Every file's size, and every link's target."""
        return {
            path: os.readlink(path) if path.is_symlink() else path.stat().st_size
            for path in self.home.rglob("*")
            if path.is_symlink() or path.is_file()
        }

    def kv_models(self):
        listing = json.loads(self.moraine("kv", "list", "--json").stdout)
        return sorted(model["name"] for model in listing["models"])


@pytest.fixture
def store(moraine, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with closing(Hub({})) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield Store(moraine, tmp_path, hub)
        assert hub.seen == []


def pull_safetensors(store):
    (store.home / "own").mkdir()
    folder = Checkpoint("llama").write(store.home / "own" / "tuned", shards=2)
    store.hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    path = Path(store.moraine("pull", "hf:org/model", check=True).stdout.decode().strip())
    store.hub.seen.clear()
    return folder, path


def test_an_empty_list_says_how_to_get_a_model(store):
    result = store.moraine("list", check=True)
    assert result.stdout.split() == [b"NAME", b"SIZE", b"MODIFIED"]
    assert b"moraine pull" in result.stderr
    assert store.contents() == {}


def test_list_shows_what_can_run_and_points_out_the_rest(store):
    [path, *_] = store.add("org/m", {"m-Q4_K_M.gguf": LLAMA, "mmproj-F16.gguf": b"eyes", **SHARDS})
    store.add("org/cut", dict(list(SHARDS.items())[:2]))
    store.add("org/damaged", {"m-Q4_0.gguf": LLAMA[:-9]})
    store.add("org/zebra", {"m-Q4_0.gguf": LLAMA.replace(b"llama", b"zebra")})
    store.blob("org/begun", "0123.incomplete", QWEN[:1000])
    store.add("other/pictures", {"m-Q4_0.gguf": LLAMA.replace(b"tokenizer.ggml", b"tokenizer.none")})
    store.add("other/bert", {"config.json": b"{}", "model.safetensors": b"weights"})
    store.blob("other/bert", "4567.incomplete", b"more weights")
    (store.root / "models--broken").write_text("no folder")
    (store.folder("org/damaged") / "refs" / "main").write_bytes(b"x" * 5000)
    before = store.contents()

    models = store.listed()
    assert list(models) == ["org/m:Q4_K_M", "org/m:Q8_0"]
    expected = {"reference": "hf:org/m:Q4_K_M", "path": str(path), "bytes": len(LLAMA) + 4}
    assert models["org/m:Q4_K_M"].items() >= expected.items()
    assert models["org/m:Q8_0"]["bytes"] == sum(map(len, SHARDS.values())) + 4
    unusable = store.listed("unusable")
    assert list(unusable) == ["org/begun:partial", "org/cut:Q8_0", "org/damaged:Q4_0", "org/zebra:Q4_0"]
    assert "00003-of-00003" in unusable["org/cut:Q8_0"]["reason"]

    result = store.moraine("list", check=True)
    assert [line.split()[0] for line in result.stdout.decode().splitlines()[1:]] == list(models)
    assert all(name in result.stderr.decode() for name in unusable)
    assert store.contents() == before

    store.remove("other/pictures", status=2)
    store.remove("other/bert", status=2)
    store.remove("hf:org/begun:Q4_K_M", "org/cut:Q8_0", "org/damaged", "org/zebra:q4_0")
    assert store.listed("unusable") == {}
    assert not any(store.folder(name).exists() for name in ("org/begun", "org/cut", "org/zebra"))


def test_commands_take_a_listed_name(store):
    store.add("org/m", {"a-Q4_K_M.gguf": LLAMA, "b-Q4_K_M.gguf": QWEN})
    store.add("org/m", {"a-Q6_K.gguf": MIXTRAL}, OLD)
    models = store.listed()
    assert list(models) == ["org/m:Q6_K", "org/m:a-Q4_K_M.gguf", "org/m:b-Q4_K_M.gguf"]
    for name, model in models.items():
        plans = [store.moraine("plan", each, "--json", CPU, check=True) for each in (name, model["path"])]
        assert len({json.loads(plan.stdout)["host"]["dense"] for plan in plans}) == 1
        store.moraine("tokenize", model["reference"], check=True)
    for name in ("org/m", "org/m:Q4_K_M"):
        assert b"'org/m:a-Q4_K_M.gguf', 'org/m:b-Q4_K_M.gguf'" in store.moraine("tokenize", name).stderr
        assert "'org/m:a-Q4_K_M.gguf', 'org/m:b-Q4_K_M.gguf'" in store.remove(name, status=2)
    completed = store.moraine("__complete", "remove", "org/m:Q6_K", "org/m:b").stdout
    assert completed == b"words\norg/m:b-Q4_K_M.gguf\n"

    (store.home / "org").mkdir()
    (store.home / "org" / "m:Q6_K").write_text("A file of that name wins.")
    assert b"not a GGUF" in store.moraine("tokenize", "org/m:Q6_K").stderr


def test_a_sidecar_goes_with_the_last_quant(store):
    [_, sidecar, *shards] = store.add(
        "org/m", {"m-Q4_K_M.gguf": LLAMA, "mtp-m-Q4_0.gguf": b"drafts", **SHARDS}
    )
    store.add("org/m", {"m-Q4_K_M.gguf": QWEN}, OLD)
    store.remove("org/m:Q4_K_M", "org/absent", status=2)
    assert store.remove("org/m:Q4_K_M") == "removed org/m:Q4_K_M\nfreed 1.30 MiB\n"
    assert all(path.exists() for path in (sidecar, *shards))
    assert len(os.listdir(store.folder("org/m") / "blobs")) == 4
    store.remove(shards[0])
    assert os.listdir(store.root) == []


def test_partial_downloads(store):
    store.add("org/m", {"m-Q4_K_M.gguf": LLAMA, **dict(list(SHARDS.items())[:1])})
    shard = store.blob("org/m", "01.incomplete", list(SHARDS.values())[1][:900])
    other = store.blob("org/m", "23.incomplete", QWEN[:100])
    lock = store.root / ".locks" / "models--org--m" / "01.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "downloading" in store.remove("org/m:Q4_K_M", "org/m:Q8_0", status=1)
    assert "moraine remove org/m:partial" in store.remove("org/m:Q8_0")
    assert (shard.exists(), other.exists()) == (False, True)
    store.remove("org/m")
    assert store.contents() == {}


def test_an_import_goes_with_its_safetensors_unless_they_are_the_users(store):
    folder, path = pull_safetensors(store)
    twin = shutil.copytree(folder, store.home / "twin" / "tuned")
    theirs = store.contents().keys() & {*folder.iterdir(), *twin.iterdir()}
    store.moraine("tokenize", folder, check=True)
    models = store.listed()
    assert list(models) == ["org/model", "tuned"]
    assert models["org/model"]["reference"] == "hf:org/model"
    assert models["org/model"]["bytes"] == path.stat().st_size + sum(map(len, store.hub.files.values()))
    for name in models:
        store.moraine("run", name, *PROMPT, check=True)
    assert len(store.kv_models()) == 2

    store.moraine("tokenize", twin, check=True)
    namesakes = [name for name in store.listed() if name.startswith("tuned~")]
    assert len(namesakes) == 2
    assert namesakes[0] in store.remove("tuned", status=2)
    assert "your own files" in store.remove(folder, status=2)
    assert "was KV" in store.remove("org/model", *namesakes)
    assert store.kv_models() == []
    assert {path for path in store.contents() if path.is_relative_to(store.home / "hf")} == set()
    assert os.listdir(store.home / "cache" / "moraine" / "imported") == []
    assert theirs <= store.contents().keys()


def test_safetensors_that_were_never_imported_stay(store):
    _, path = pull_safetensors(store)
    files = store.hub.files | {"config.json": store.hub.files["config.json"] + b" "}
    others = store.add("org/model", files, OLD)
    store.remove("hf:org/model")
    assert not path.exists()
    assert [link.read_bytes() for link in others] == list(files.values())
    assert store.listed() == store.listed("unusable") == {}


def test_safetensors_whose_download_was_cut_short(store):
    folder = Checkpoint("llama").write(store.home / "own", shards=2)
    store.add(
        "org/m", {file.name: file.read_bytes() for file in folder.iterdir() if "00002-of" not in file.name}
    )
    store.blob("org/m", "01.incomplete", b"the second shard")
    assert list(store.listed("unusable")) == ["org/m"]
    store.remove("org/m")
    assert os.listdir(store.root) == []


def test_only_the_models_own_kv_goes(store):
    store.add("org/m", {"m-Q4_K_M.gguf": QWEN})
    store.add("org/twin", {"m-Q4_K_M.gguf": QWEN})
    for name, kind in (("org/m", "f16"), ("org/m", "q8_0"), ("org/twin", "f16")):
        store.moraine("run", name, *PROMPT, f"--set=kv.type={kind}", check=True)
    assert len(store.kv_models()) == 3
    assert "was KV" in store.remove("org/m")
    [kept] = store.kv.glob("*.index")
    store.moraine("run", "org/twin", *PROMPT, check=True)
    assert list(store.kv.glob("*.index")) == [kept]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_kv_goes_while_a_server_runs_and_evicts(store, serve, is_loaded):
    [model] = store.add("org/m", {"m-Q4_K_M.gguf": LLAMA})
    store.moraine("run", "org/m", *PROMPT, check=True)
    [own] = store.kv.glob("*.index")
    settings = f"--set=kv.dir={store.kv}", "--set=kv.disk=512KiB", "--set=model.context=256"
    server = serve(model if is_loaded else MODELS / "qwen3.gguf", *settings)
    before = answer(server, prompt_of(100, 0))[0]
    assert "was KV" in store.remove("org/m")
    assert (is_loaded or not own.exists()) and store.listed() == {}
    for seed in range(1, 30):
        answer(server, prompt_of(200, seed))
    assert_equal(answer(server, prompt_of(100, 0))[0], before)
    server.process.terminate()
    assert server.process.wait() == 0 and "error" not in server.log()
    assert len(store.kv_models()) == 1
    store.moraine("kv", "verify", check=True)


def test_a_part_of_a_name_removes_nothing_and_gets_the_whole(store):
    store.add("org/SmolLM2", {"m-Q4_K_M.gguf": LLAMA})
    assert "did you mean 'org/SmolLM2:Q4_K_M'" in store.remove("smollm2", status=2)


def test_no_link_is_followed_out_of_the_cache(store):
    own = store.home / "own.gguf"
    own.write_bytes(LLAMA)
    store.link("org/linked", "m-Q4_0.gguf", own)
    said = store.remove("org/linked")
    assert "own.gguf' is outside" in said and "freed 0 " in said
    assert own.read_bytes() == LLAMA

    for repository, part, status in (("org/moved", "", 2), ("org/blobs", "blobs", 0)):
        store.add(repository, {"m-Q4_0.gguf": LLAMA})
        inside, outside = store.folder(repository) / part, store.home / repository.replace("/", "-")
        inside.rename(outside)
        inside.symlink_to(outside)
        store.remove(repository, status=status)
        assert next(outside.rglob(sha256(LLAMA))).read_bytes() == LLAMA


@pytest.mark.parametrize("seed", range(8))
def test_removal_takes_all_that_is_the_models_alone_and_nothing_else(store, seed):
    """Random caches, whose blobs are shared among quants, revisions, repositories and other programs."""
    rng = random.Random(seed)
    own = store.home / "own.gguf"
    own.write_bytes(LLAMA)
    links = {}  # by the model's name; None for other programs' files

    def add(name, repository, path, data, commit):
        blob = store.folder(repository) / "blobs" / sha256(data)
        if not blob.exists() and rng.random() < 0.4:  # huggingface_hub's store for all repositories
            shared = store.root / "blobs" / sha256(data)[:2] / sha256(data)
            for each in (shared, blob):
                each.parent.mkdir(parents=True, exist_ok=True)
            shared.write_bytes(data)
            blob.symlink_to(os.path.relpath(shared, blob.parent))
        elif not blob.exists():
            store.blob(repository, blob.name, data)
        target = own if data is LLAMA and rng.random() < 0.2 and blob.resolve() in reached(links) else blob
        links.setdefault(name, []).append(store.link(repository, path, target, commit))

    def reached(groups):
        """The links of these groups, and all that they lead to."""
        found = set()
        for path in (link for group in groups.values() for link in group):
            found.add(path)
            while path.is_symlink():
                found.add(path := Path(os.path.normpath(path.parent / os.readlink(path))))
        return found

    for repository in ("org/a", "org/b", "other/a"):
        for quant in rng.sample(["Q4_0", "Q4_K_M", "Q6_K", "Q8_0"], rng.randint(1, 3)):
            for commit in rng.sample([MAIN, OLD], rng.randint(1, 2)):
                files = SHARDS if quant == "Q8_0" else {f"m-{quant}.gguf": rng.choice([LLAMA, QWEN])}
                for path, data in files.items():
                    add(f"{repository}:{quant}", repository, path, data, commit)
        if rng.random() < 0.5:
            add(None, repository, "weights.bin", rng.choice([QWEN, b"theirs"]), MAIN)

    while names := sorted(filter(None, links)):
        models = store.listed()  # which opens each
        assert list(models) == names
        chosen = rng.sample(names, rng.randint(1, min(3, len(names))))
        doomed = reached({name: links.pop(name) for name in chosen}) - reached(links) - {own}
        before = store.contents()
        store.remove(*chosen)
        after = store.contents()
        assert after.items() <= before.items()
        gone = before.keys() - after.keys()
        assert {path for path in gone if path.parent.name != "refs"} == doomed
        assert not any((ref.parents[1] / "snapshots" / MAIN).exists() for ref in gone - doomed)
    assert store.listed() == store.listed("unusable") == {}
