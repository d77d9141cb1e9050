"""hf:ORG/REPO and `moraine pull`, against a hub on loopback."""

import fcntl
import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from harness import MODELS, ROOT, TIMEOUT, wait_for
from mock_hub import Answer, Hub, Site, as_json, sha256
from model_copy import Copy
from pulling import CPU, DATA, GREEDY, MODEL, NAME, assert_fails, cut, write

TOKEN = "hf_verySecretToken"
SPLIT = {
    f"Q8_0/tiny é-Q8_0-0000{n}-of-00003.gguf": (MODELS / f"qwen3moe-split-0000{n}-of-00003.gguf").read_bytes()
    for n in (1, 2, 3)
}


@pytest.fixture
def partial(repository):
    return repository / "blobs" / f"{sha256(DATA)}.incomplete"


def first(*answers):
    """An intercept that gives these answers, and then lets the rest through."""
    left = list(answers)
    return lambda seen, answer: left.pop(0) if left else None


def ranges(site):
    return [seen.headers["Range"] for seen in site.seen]


def test_the_cache_has_the_standard_layout(hub, pull, repository):
    path = pull()
    assert path == repository / "snapshots" / hub.commit / NAME
    assert str(path.readlink()) == f"../../blobs/{sha256(DATA)}"
    assert path.read_bytes() == DATA
    assert (repository / "refs/main").read_text() == hub.commit
    assert os.listdir(repository / "blobs") == [sha256(DATA)]
    assert pull() == path
    assert len(hub.storage.seen) == 1


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_variables_move_the_cache(hub, pull, monkeypatch, tmp_path, variable, below):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv(variable, str(tmp_path / "é x"))
    assert pull().parents[3] == tmp_path / "é x" / below


def test_huggingface_hub_shares_the_cache(hub, pull, monkeypatch, repository):
    pytest.importorskip("huggingface_hub")

    def python(expression):
        code = f"from huggingface_hub import *; print({expression})"
        return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=TIMEOUT).strip()

    hub.files |= {"sub/tiny-Q2_K.gguf": DATA[::-1]}
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    theirs = python("hf_hub_download('org/model', 'sub/tiny-Q2_K.gguf')")
    assert str(pull(f"{MODEL}:Q2_K")) == theirs
    ours = pull()
    assert hub.storage.sent == 2 * len(DATA)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    found = (
        f"hf_hub_download('org/model', '{NAME}'), scan_cache_dir().warnings, scan_cache_dir().size_on_disk"
    )
    assert python(found) == f"{ours} [] {2 * len(DATA)}"


def test_a_split_model_is_pulled_from_a_paged_listing_and_runs(hub, moraine, serve, tmp_path):
    hub.files |= SPLIT
    hub.page = 2
    expected = moraine("run", MODELS / "qwen3moe-split-00001-of-00003.gguf", *GREEDY).stdout
    result = moraine("run", f"{MODEL}:q8_0", *GREEDY)
    assert (result.returncode, result.stdout) == (0, expected)
    assert sum("cursor=" in seen.target for seen in hub.seen) == 2
    assert hub.storage.sent == sum(map(len, SPLIT.values()))

    hub.seen.clear()
    write(tmp_path / "m.toml", b"model.path = 'hf:org/model:Q8_0'")
    assert moraine("run", "--config", tmp_path / "m.toml", *GREEDY).stdout == expected
    assert serve(f"{MODEL}:Q8_0").get("/v1/models").json()["data"][0]["id"] == "tiny é-Q8_0"
    assert hub.seen == []


@pytest.mark.parametrize(
    "command",
    [("run", MODEL, "Hi"), ("bench", MODEL), ("serve", MODEL, "--port=0")],
    ids=lambda words: words[0],
)
@pytest.mark.parametrize("fault", ["architecture", "room"])
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, moraine, repository, command, fault):
    data = (MODELS / "llama.gguf").read_bytes()
    if fault == "architecture":
        hub.files[NAME] = data.replace(b"llama", b"zebra")
        assert_fails(moraine(*command, *CPU), 2, "zebra", "moraine pull")
    else:
        hub.files[NAME] = data
        result = moraine(*command, "--set=gpu.devices=emulated", "--set=gpu.memory=1KiB")
        assert_fails(result, 3, "too little", "it fits with", "moraine pull")
    assert hub.storage.sent < len(data) / 4
    assert not list(repository.glob("blobs/*"))


def test_a_missing_shard_is_fetched(hub, moraine, pull):
    hub.files = SPLIT
    third = pull().with_name("tiny é-Q8_0-00003-of-00003.gguf")
    third.resolve().unlink()
    assert moraine("run", MODEL, *GREEDY).returncode == 0


def test_an_unknown_quant_lists_those_there(hub, moraine):
    hub.files |= SPLIT
    assert_fails(moraine("pull", f"{MODEL}:Q4_K"), 2, "'Q4_K'", "'Q4_K_M', 'Q8_0'")


def test_plan_and_tokenize_read_only_headers(hub, moraine, monkeypatch, tmp_path):
    local = ROOT / "models/demo.gguf"
    hub.files = {NAME: local.read_bytes()}
    write(tmp_path / "machine.toml", b"[host]\nmemory = '64GiB'\ncores = 8\n")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for command, *arguments in [("plan", "--json", "--machine", tmp_path / "machine.toml"), ("tokenize",)]:
        hub.storage.sent = 0
        result = moraine(command, MODEL, *arguments, input=b"Good evening")
        assert (result.returncode, result.stdout) == (
            0,
            moraine(command, local, *arguments, input=b"Good evening").stdout,
        )
        assert 0 < hub.storage.sent < local.stat().st_size / 10
    assert not (tmp_path / "home").exists()
    assert os.listdir(tmp_path / "tmp") == []

    hub.files = SPLIT
    assert json.loads(moraine("plan", MODEL, "--json", *CPU).stdout)["fits"]
    hub.files = {NAME: DATA}
    assert_fails(moraine("plan", MODEL, *CPU), 2, NAME, "not a GGUF")


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "llama.novel", "prism.hadamard.transform"])
def test_plan_refuses_a_header_on_the_hub_as_serve_would(hub, moraine, tmp_path, key):
    hub.files = {NAME: Copy("llama").put({key: "unheard-of"}).write(tmp_path).read_bytes()}
    assert_fails(moraine("plan", MODEL, *CPU), 2, key)
    assert not (tmp_path / "home").exists()


def test_dropped_connections_are_resumed_for_as_long_as_they_advance(hub, pull):
    hub.storage.intercept = cut(40_000)
    assert pull().read_bytes() == DATA
    assert ranges(hub.storage) == [None, *(f"bytes={n}-" for n in range(40_000, 300_000, 40_000))]


def test_a_killed_download_resumes(hub, pull, moraine_binary, repository, partial):
    release = threading.Event()
    hub.storage.intercept = cut(100_000, release)
    with subprocess.Popen([moraine_binary, "pull", MODEL]) as process:
        wait_for(lambda: partial.exists() and partial.stat().st_size == 100_000, "the first bytes")
        process.kill()
    release.set()
    assert not list(repository.glob("snapshots/*/*"))
    hub.storage.intercept = first()
    assert pull().read_bytes() == DATA
    assert ranges(hub.storage) == [None, "bytes=100000-"]
    assert not partial.exists()


def test_a_stalled_download_resumes(hub, pull, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    release = threading.Event()
    hub.storage.intercept = first(Answer(200, {}, DATA, 0, release))
    assert pull().read_bytes() == DATA
    release.set()


@pytest.mark.parametrize(
    "left", [b"x" * 1000, DATA, bytes(len(DATA)), DATA + b"x"], ids=["damaged", "whole", "zeros", "too-long"]
)
def test_whatever_was_left_the_result_is_right(hub, pull, partial, left):
    write(partial, left)
    assert pull().read_bytes() == DATA


@pytest.mark.parametrize("answer", [Answer(200, {}, DATA), Answer(416)], ids=["ignored", "refused"])
def test_a_server_without_ranges(hub, pull, partial, answer):
    write(partial, DATA[:1000])
    hub.storage.intercept = first(answer)
    assert pull().read_bytes() == DATA


def test_a_wrong_checksum_is_refused(hub, moraine, repository):
    hub.storage.intercept = first(Answer(200, {}, DATA[:-1] + b"?"))
    assert_fails(moraine("pull", MODEL), 1, NAME, "SHA-256", sha256(DATA))
    assert [path for path in repository.rglob("*") if not path.is_dir()] == []


def test_a_wrong_size_is_refused(hub, moraine):
    hub.storage.intercept = first(Answer(200, {}, b"<html>Log in</html>"))
    assert_fails(moraine("pull", MODEL), 1, NAME, "19 bytes", "300000")


def test_verify_replaces_a_damaged_file(hub, pull):
    pull().write_bytes(DATA[:10])
    assert pull().read_bytes() == DATA
    pull().write_bytes(bytes(len(DATA)))
    assert pull(MODEL, "--verify").read_bytes() == DATA


def test_two_pulls_download_once(hub, moraine_binary, partial, tmp_path):
    release = threading.Event()
    hub.storage.intercept = cut(1000, release)
    command = [moraine_binary, "pull", MODEL]
    with subprocess.Popen(command) as one:
        try:
            wait_for(lambda: hub.storage.seen, "the first request")
            lock = tmp_path / f"home/hub/.locks/models--org--model/{sha256(DATA)}.lock"
            with lock.open() as file, pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            two = subprocess.Popen(command, stderr=subprocess.PIPE)
            assert any(b"waiting" in line for line in two.stderr)
        finally:
            release.set()
        two.communicate(timeout=TIMEOUT)
    assert (one.returncode, two.returncode, len(hub.storage.seen)) == (0, 0, 1)
    assert partial.with_suffix("").read_bytes() == DATA


def test_pull_updates_and_a_failed_update_keeps_the_old_model(hub, moraine, pull, repository):
    old, commit = pull(), hub.commit
    hub.files[NAME] = DATA[::-1]
    hub.storage.intercept = first(Answer(403))
    assert_fails(moraine("pull", MODEL), 1, "403", hub.storage.url)
    assert (repository / "refs/main").read_text() == commit
    assert (pull().read_bytes(), old.read_bytes()) == (DATA[::-1], DATA)


def test_revisions(hub, pull, repository):
    assert pull(f"{MODEL}@{hub.commit}") == pull(f"{MODEL}@v1:Q4_K_M")
    assert os.listdir(repository / "refs") == ["v1"]


@pytest.mark.parametrize("way", ["offline", "unreachable"])
def test_without_the_hub(hub, moraine, pull, monkeypatch, way):
    hub.files |= {"tiny-Q2_K.gguf": b"2"}
    earlier = pull(f"{MODEL}:Q2_K")
    hub.files |= {"README.md": b"A new commit"}
    path = pull()
    hub.seen.clear()
    if way == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    else:
        hub.close()
    assert (pull(), pull(f"{MODEL}:Q2_K")) == (path, earlier)
    result = moraine("pull", f"{MODEL}:Q8_0")
    assert_fails(result, *((2, "HF_HUB_OFFLINE") if way == "offline" else (1, "cannot reach", hub.url)))
    assert b"trying again" not in result.stderr
    assert hub.seen == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Answer(401, {"X-Error-Code": "RepoNotFound"}), ["401", "not found", "HF_TOKEN"]),
        (Answer(401, {"X-Error-Code": "GatedRepo"}), ["401", "accept its terms", "HF_TOKEN"]),
        (Answer(403, {"X-Error-Code": "GatedRepo"}), ["403", "accept its terms"]),
        (Answer(404, {"X-Error-Code": "RepoNotFound"}), ["404", "not found"]),
        (Answer(404, {"X-Error-Code": "RevisionNotFound"}), ["404", "revision"]),
    ],
)
def test_refusals_are_explained_and_not_retried(hub, moraine, tmp_path, answer, words):
    hub.intercept = lambda *_: answer
    assert_fails(moraine("pull", MODEL), 2, "org/model", *words)
    assert len({seen.target for seen in hub.seen}) == len(hub.seen)
    assert not (tmp_path / "home").exists()


def test_a_gated_repository_lists_files_that_it_will_not_send(hub, moraine):
    hub.intercept = lambda seen, _: "/resolve/" in seen.path and Answer(403, {"X-Error-Code": "GatedRepo"})
    assert_fails(moraine("pull", MODEL), 2, NAME, "gated")


@pytest.mark.parametrize(
    ("answer", "pause"),
    [
        (Answer(429, {"Retry-After": 1}), 1),
        (Answer(429, {"RateLimit": '"api";r=0;t=1'}), 1),
        (Answer(503, {"RateLimit": '"api";r=9;t=200'}), 0.25),
    ],
)
def test_passing_failures_are_waited_out(hub, moraine, answer, pause):
    hub.intercept = first(answer)
    result = moraine("pull", MODEL)
    assert result.returncode == 0
    assert f"trying again in {pause} s".encode() in result.stderr


def test_waiting_is_bounded(hub, moraine):
    hub.intercept = lambda *_: Answer(429, {"Retry-After": 86400})
    assert_fails(moraine("pull", MODEL), 1, "429", "rate limit", "86400 s")
    hub.seen.clear()
    hub.intercept = lambda *_: Answer(500)
    assert_fails(moraine("pull", MODEL), 1, "500")
    assert len(hub.seen) == 6


def test_a_renamed_repository_keeps_the_token(hub, pull, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.intercept = lambda seen, _: (
        "old" in seen.path and Answer(307, {"Location": seen.target.replace("old", "org")})
    )
    assert pull("hf:old/model").read_bytes() == DATA
    assert {seen.headers["Authorization"] for seen in hub.seen} == {f"Bearer {TOKEN}"}


def test_redirects_that_lead_nowhere(hub, moraine, tmp_path):
    hub.intercept = lambda seen, _: Answer(302, {"Location": seen.target})
    assert_fails(moraine("pull", MODEL), 1, "redirects more than")
    hub.intercept = lambda seen, _: Answer(302, {"Location": tmp_path.as_uri()})
    assert_fails(moraine("pull", MODEL), 1, "not HTTP")


@pytest.mark.parametrize("place", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_hub_alone(hub, moraine, monkeypatch, tmp_path, place):
    file = tmp_path / ("home/token" if place == "HF_HOME" else "secret")
    write(file, f"\ufeff{TOKEN}\r\n".encode())
    if place != "HF_HOME":
        monkeypatch.setenv(place, TOKEN if place == "HF_TOKEN" else str(file))
    with closing(Site(lambda seen: as_json([]))) as other:
        link = {"Link": f'<{other.url}/more>; rel="next"'}
        hub.intercept = lambda seen, answer: "/tree/" in seen.path and Answer(200, link, answer.body)
        hub.storage.intercept = first(Answer(503))
        result = moraine("pull", MODEL)
    assert result.returncode == 0
    assert {seen.headers["Authorization"] for seen in hub.seen} == {f"Bearer {TOKEN}"}
    assert other.seen and hub.storage.seen
    assert all(TOKEN not in f"{seen.target}{seen.headers}" for seen in other.seen + hub.storage.seen)
    assert TOKEN.encode() not in result.stderr and b"s3cret" not in result.stderr


def test_the_token_is_in_no_error(hub, moraine, monkeypatch):
    hub.intercept = lambda seen, _: Answer(
        401, {"X-Error-Message": f"Invalid: {seen.headers['Authorization']}"}
    )
    for token, word in [(TOKEN, "Invalid"), (f"{TOKEN}\r\nX-More: 1", "one word")]:
        monkeypatch.setenv("HF_TOKEN", token)
        result = moraine("pull", MODEL)
        assert_fails(result, 2, "HF_TOKEN", word)
        assert TOKEN.encode() not in result.stderr


def without_children(seen, answer):
    if "/tree/" in seen.path and not seen.path.endswith("/Q8_0"):
        return as_json([entry for entry in json.loads(answer.body) if "/" not in entry["path"]])


MIRRORS = {
    "no-tree": lambda seen, _: "/tree/" in seen.path and Answer(404),
    "only-tree": lambda seen, _: "/api/" in seen.path and "/tree/" not in seen.path and Answer(404),
    "only-plain-info": lambda seen, _: "/api/models/org/model/" in seen.path and Answer(404),
    "no-head": lambda seen, _: ("/tree/" in seen.path or seen.method == "HEAD") and Answer(405),
    "no-commits": lambda seen, _: "/main" not in seen.path and Answer(404),
    "not-recursive": without_children,
}


@pytest.mark.parametrize("mirror", MIRRORS)
def test_mirrors_with_part_of_the_api(hub, pull, monkeypatch, repository, mirror):
    hub.files, hub.prefix, hub.intercept = SPLIT, "/mirror/hf", MIRRORS[mirror]
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/mirror/hf/")
    pull()
    for path, data in SPLIT.items():
        link = repository / "snapshots" / hub.commit / path
        assert (link.resolve().name, link.read_bytes()) == (sha256(data), data)


def test_a_portal_in_place_of_the_hub(hub, moraine):
    hub.intercept = lambda *_: Answer(200, {}, b"<html>Log in</html>")
    assert_fails(moraine("pull", MODEL), 1, "no list of files")


def test_no_listed_name_leaves_the_cache(hub, moraine, tmp_path):
    hub.files = {"../../../../../out-Q4_K_M.gguf": DATA, f"{tmp_path}/out-Q8_0.gguf": DATA}
    assert_fails(moraine("pull", MODEL), 2, "no GGUF")
    assert os.listdir(tmp_path) == []


def list_as(hub, size):
    entry = {"type": "file", "path": NAME, "size": size, "lfs": {"oid": sha256(DATA), "size": size}}
    hub.intercept = lambda seen, _: "/tree/" in seen.path and as_json([entry])


def test_free_space_is_checked_first(hub, moraine, tmp_path):
    list_as(hub, 2 * shutil.disk_usage(tmp_path).total)
    assert_fails(moraine("pull", MODEL), 3, "disk space")
    assert not any("/resolve/" in seen.path for seen in hub.seen)


def test_a_refused_file_over_50_gb(hub, moraine, tmp_path):
    list_as(hub, 50 * 10**9 + 1)
    if shutil.disk_usage(tmp_path).free < 51 * 10**9:
        pytest.skip("less than 51 GB of free disk")
    hub.storage.intercept = lambda *_: Answer(400)
    assert_fails(moraine("pull", MODEL), 1, "50 GB", f"hf download org/model '{NAME}'")
    assert ranges(hub.storage) == [f"bytes=0-{8 * 2**30 - 1}"]


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxies(hub, pull, monkeypatch, variable):
    with closing(
        Site(lambda seen: hub.storage.route(seen) if "signature" in seen.target else hub.route(seen))
    ) as proxy:
        monkeypatch.setenv(variable, proxy.url)
        assert pull().read_bytes() == DATA
        assert hub.seen == hub.storage.seen == []
        proxy.seen.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        pull()
        assert proxy.seen == []


def test_certificates(hub, moraine, pull, monkeypatch, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("no openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -nodes -newkey ed25519 -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *options.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    variables = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
    for variable in variables:
        monkeypatch.delenv(variable, raising=False)
    with closing(Hub(hub.files, tls)) as secure:
        monkeypatch.setenv("HF_ENDPOINT", secure.url)
        assert_fails(moraine("pull", MODEL), 1, "SSL_CERT_FILE")
        for variable in variables:
            monkeypatch.setenv(variable, str(certificate))
            assert pull(MODEL, "--verify").read_bytes() == DATA
            monkeypatch.delenv(variable)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        secure.intercept = lambda seen, _: Answer(302, {"Location": hub.url + seen.target})
        assert_fails(moraine("pull", MODEL, "--verify"), 1, "not encrypted")
    assert hub.seen == []
