"""`moraine kv replay`: the paging policy on recorded requests."""

import json

import pytest

from harness import SHARED

TRACES = SHARED / "traces"
MI = 1 << 20


def line(tokens, ids):
    return json.dumps({"timestamp": 0, "input_length": tokens, "hash_ids": ids})


@pytest.fixture
def replay(moraine):
    def run(trace, capacity):
        result = moraine("kv", "replay", trace, "--capacity-tokens", str(capacity), "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def public_trace(name):
    path = TRACES / f"{name}_trace.jsonl"
    if not path.is_file():
        pytest.skip(f"{path} is absent")
    return path


@pytest.mark.parametrize(
    ("capacity", "hits"), [(0, 0), (511, 0), (512, 1024), (MI, 1024 + 1100), (1 << 50, 1024 + 1100)]
)
def test_hits_are_the_tokens_of_the_cached_prefix(replay, tmp_path, capacity, hits):
    lines = [
        line(1100, [1, 2, 3]),
        line(1500, [1, 2, 4]),
        "",
        line(1100, [1, 2, 3]),
        line(1024, [5, 2]),
        line(0, []),
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    report = replay(trace, capacity)
    assert (report["requests"], report["prompt_tokens"], report["hit_tokens"]) == (5, 4724, hits)
    assert report["hit_rate"] == pytest.approx(hits / 4724)


def test_the_plain_report_is_one_line(moraine, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text(f"{line(512, [7])}\n" * 2)
    result = moraine("kv", "replay", trace, "--capacity-tokens", "4096")
    assert result.stdout == b"2 requests, 1024 prompt tokens: 50.00% cached (LRU: 50.00%)\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["no requests"]),
        (line(1, [1]) + '\n{"input_length": 1', ["line 2"]),
        ("[]", ["line 1"]),
        ('{"hash_ids": []}', ["line 1", "input_length"]),
        (line(-1, []), ["input_length"]),
        (line(1 << 63, []), ["input_length"]),
        (line(1, None), ["hash_ids"]),
        (line(600, [1, "2"]), ["hash_ids[1]"]),
        (line(64, [1, 2, 3, 4]), ["4 ids for 64 tokens"]),
    ],
)
def test_a_bad_trace_is_refused(moraine, tmp_path, text, words):
    (tmp_path / "bad.jsonl").write_text(text)
    result = moraine("kv", "replay", "bad.jsonl", "--capacity-tokens", "4096", "--json", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)
    for word in ["bad.jsonl", *words]:
        assert word in result.stderr.decode()


@pytest.mark.parametrize("flags", [[], ["--capacity-tokens=-1"], ["--capacity-tokens", "1GiB"]])
def test_the_capacity_must_be_a_count(moraine, flags):
    result = moraine("kv", "replay", "trace.jsonl", *flags)
    assert result.returncode == 2
    assert b"--capacity-tokens" in result.stderr


@pytest.mark.parametrize(
    ("capacity", "least", "lru"), [(MI, 0.105, 0.056), (4 * MI, 0.21, 0.185), (16 * MI, 0.34, 0.341)]
)
def test_conversations_hit_more_than_under_lru(replay, capacity, least, lru):
    report = replay(public_trace("conversation"), capacity)
    assert report["hit_rate"] >= least
    assert report["lru_hit_rate"] == pytest.approx(lru, abs=0.001)


@pytest.mark.parametrize("capacity", [1 << power for power in range(16, 26)])
def test_the_synthetic_trace_does_not_fall_behind_lru(replay, capacity):
    report = replay(public_trace("synthetic"), capacity)
    assert report["hit_rate"] >= report["lru_hit_rate"] - 0.005
