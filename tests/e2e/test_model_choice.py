"""Which of a publisher's files is taken for the model: on the hub, in its cache, and in a folder."""

import json
import subprocess

import gguf
import numpy as np
import pytest

from harness import MODELS
from mock_hub import Answer, sha256
from pulling import CPU, GREEDY, MODEL, assert_fails, cut, write

WHOLE = (MODELS / "gemma3-odd.gguf").read_bytes()
OTHER = (MODELS / "glm4moe-odd.gguf").read_bytes()
ANTIREZ = "DeepSeek-V4-Flash-IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix.gguf"
ANTIREZ_MTP = "DeepSeek-V4-Flash-MTP-Q4K-Q8_0-F32.gguf"


@pytest.fixture(scope="module")
def sidecars(tmp_path_factory):
    """By llama.cpp's writer. Each is as large as a model here, so that only its header gives it away."""

    def made(architecture, tensors, kind="model"):
        path = tmp_path_factory.mktemp("sidecar") / "file.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_type(kind)
        for name in tensors:
            writer.add_tensor(name, np.zeros(len(WHOLE) // 4 // len(tensors), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()

    ends = ["token_embd.weight", "output_norm.weight"]
    return {
        "ds4": made("deepseek4", ["mtp.0.e_proj.weight"]),
        "nextn": made("qwen35moe", [*ends, "blk.40.attn_q.weight", "blk.40.nextn.eh_proj.weight"]),
        "eagle3": made("eagle3", [*ends, "blk.0.attn_q.weight"]),
        "imatrix": made("", ["blk.0.attn_q.weight.in_sum2"], "imatrix"),
    }


def in_parts(name, data, count):
    size = -(-len(data) // count)
    return {f"{name}.part{n + 1}of{count}": data[n * size : (n + 1) * size] for n in range(count)}


@pytest.fixture(params=["hub", "cache"])
def publish(request, hub, repository, monkeypatch):
    """Puts files on the hub, or else in the cache, as another program would, with the hub out of reach."""

    def put(files):
        hub.files = files
        if request.param == "cache":
            for name, data in files.items():
                write(repository / "snapshots" / hub.commit / name, data)
            write(repository / "refs/main", hub.commit.encode())
            monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    return put


@pytest.fixture
def model_in(moraine, tmp_path):
    """The result of a greedy run on a folder of these files."""

    def run(files, name=""):
        for path, data in files.items():
            write(tmp_path / "my folder" / path, data)
        return moraine("run", tmp_path / "my folder" / name, *GREEDY)

    return run


@pytest.fixture(scope="module")
def reply(moraine):
    return moraine("run", MODELS / "gemma3-odd.gguf", *GREEDY, check=True).stdout


@pytest.mark.parametrize("prefix", ["mtp-", "dspark-", "dflash-", "eagle3-", "MTP/MTP-"])
def test_drafters_are_not_models(publish, pull, moraine, sidecars, prefix):
    publish(
        {"m-MXFP4.gguf": WHOLE, f"{prefix}m-Q8_0.gguf": sidecars["eagle3"], f"{prefix}m-Q4_K_M.gguf": b"?"}
    )
    assert pull().name == "m-MXFP4.gguf"
    assert_fails(moraine("pull", f"{MODEL}:Q8_0"), 2, "'Q8_0'")


@pytest.mark.parametrize("sidecar", ["ds4", "nextn", "eagle3"])
def test_mtp_in_a_name_is_settled_by_the_header(publish, pull, sidecars, sidecar):
    publish({"Qwen3.6-35B-A3B-MTP-Q8_0.gguf": WHOLE, "Qwen3.6-MTP-Q4_K_M.gguf": sidecars[sidecar]})
    assert pull().read_bytes() == pull(f"{MODEL}:Q8_0").read_bytes() == WHOLE


def test_unfamiliar_tags_hide_no_model(publish, pull, moraine, sidecars):
    matrices = dict.fromkeys(["imatrix.gguf", "m-Q4_K_M-imatrix.gguf"], sidecars["imatrix"])
    publish({ANTIREZ: WHOLE, ANTIREZ_MTP: sidecars["ds4"], **matrices})
    assert {pull(MODEL + wanted).name for wanted in ("", f":{ANTIREZ}", ":IQ2XXS")} == {ANTIREZ}
    for wanted in (ANTIREZ_MTP, "F32", "Q4_K_M", "imatrix.gguf"):
        assert_fails(moraine("pull", f"{MODEL}:{wanted}"), 2, wanted)


def test_a_refusal_says_what_the_file_is_and_downloads_only_headers(hub, moraine, sidecars, repository):
    hub.files = {ANTIREZ_MTP: sidecars["ds4"]}
    assert_fails(moraine("pull", MODEL), 2, "no GGUF model", ANTIREZ_MTP, "drafter")
    hub.files |= {"m-MXFP4.gguf": WHOLE}
    assert_fails(moraine("pull", f"{MODEL}:F32"), 2, "no quant 'F32'", "drafter", "it has 'MXFP4'")
    assert hub.storage.sent < len(WHOLE) / 2
    assert not repository.exists()


def test_sidecars_do_not_hide_safetensors(hub, checkpoint, pull, sidecars):
    extra = {"m-imatrix.gguf": sidecars["imatrix"], "mtp-m-Q8_0.gguf": sidecars["nextn"]}
    hub.files |= extra
    for name, data in extra.items():
        write(checkpoint / name, data)
    assert "imported" in pull().parts
    assert "imported" in pull(checkpoint).parts


@pytest.mark.parametrize("layout", ["m-{}.gguf", "{0}/m-{0}.gguf", "{}/m.gguf"])
def test_an_exact_tag_wins(publish, pull, layout):
    publish({layout.format("IQ1_M"): WHOLE, layout.format("IQ1_M-XL"): OTHER})
    assert (pull(f"{MODEL}:IQ1_M").read_bytes(), pull(f"{MODEL}:IQ1_M-XL").read_bytes()) == (WHOLE, OTHER)


def test_a_cached_near_match_does_not_stand_for_the_hubs_exact_one(hub, moraine, pull, reply):
    hub.files = {"m-IQ1_M.gguf": WHOLE, "m-IQ1_M-XL.gguf": OTHER}
    pull(f"{MODEL}:IQ1_M-XL")
    assert moraine("run", f"{MODEL}:IQ1_M", *GREEDY).stdout == reply


def test_parts_are_joined_as_they_arrive(hub, moraine, pull, reply, repository, monkeypatch):
    hub.files = {"M.Q2_K.gguf": OTHER, **in_parts("M.Q4_K_M.gguf", WHOLE, 11)}
    assert json.loads(moraine("plan", MODEL, "--json", *CPU).stdout)["fits"]
    assert not repository.exists()

    hub.storage.sent, hub.storage.intercept = 0, cut(10_000)
    path = pull()
    assert (path.name, path.read_bytes(), hub.storage.sent) == ("M.Q4_K_M.gguf", WHOLE, len(WHOLE))
    assert len(list((repository / "blobs").iterdir())) == 1

    hub.files |= {"README.md": b"A new commit"}
    assert (pull().resolve(), hub.storage.sent) == (path.resolve(), len(WHOLE))
    path.write_bytes(WHOLE[:-1] + b"?")
    assert pull(f"{MODEL}:M.Q4_K_M.gguf.part1of11", "--verify").read_bytes() == WHOLE
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert moraine("run", MODEL, *GREEDY).stdout == reply


def test_parts_from_a_server_without_ranges_resume(hub, pull):
    hub.files = in_parts("M.Q4_K_M.gguf", WHOLE, 2)
    second = hub.files["M.Q4_K_M.gguf.part2of2"]
    answers = [Answer(200, {}, second, 5000), Answer(200, {}, second)]
    hub.storage.intercept = lambda seen, _: seen.path == f"/{sha256(second)}" and answers.pop(0)
    assert (pull().read_bytes(), answers) == (WHOLE, [])


def test_a_damaged_or_missing_part_is_refused(hub, moraine, repository):
    hub.files = {"M.Q2_K.gguf": OTHER, **in_parts("M.Q4_K_M.gguf", WHOLE, 3)}
    second = hub.files["M.Q4_K_M.gguf.part2of3"]
    hub.storage.intercept = lambda seen, _: (
        seen.path == f"/{sha256(second)}" and Answer(200, {}, second[::-1])
    )
    assert_fails(moraine("pull", MODEL), 1, "M.Q4_K_M.gguf", "checksum")
    assert [path for path in repository.rglob("*") if not path.is_dir()] == []
    del hub.files["M.Q4_K_M.gguf.part2of3"]
    assert_fails(moraine("pull", MODEL), 2, "lacks", "part2of3")


def follow_advice(result, folder):
    assert_fails(result, 2, "2 parts", str(folder))
    subprocess.run(result.stderr.decode().rpartition("with: ")[2], shell=True, cwd=folder, check=True)


@pytest.mark.parametrize("offline", ["0", "1"])
def test_cached_parts_are_explained_and_not_fetched_again(
    hub, moraine, pull, repository, monkeypatch, offline
):
    hub.files = {"M.Q2_K.gguf": OTHER, **in_parts("M.Q4_K_M.gguf", WHOLE, 2)}
    snapshot = repository / "snapshots" / hub.commit
    for name, data in hub.files.items():
        write(snapshot / name, data)
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    follow_advice(moraine("pull", MODEL), snapshot)
    assert (pull().read_bytes(), hub.storage.seen) == (WHOLE, [])


def test_an_incomplete_quant_in_the_cache_is_not_passed_over_in_silence(hub, moraine, pull, reply):
    hub.files = {"M.Q2_K.gguf": WHOLE}
    write(pull().with_name("M.Q4_K_M.gguf.part1of2"), OTHER)
    result = moraine("run", MODEL, *GREEDY)
    assert (result.stdout, b"M.Q4_K_M.gguf.part2of2" in result.stderr) == (reply, True)


def test_a_folder_is_its_one_model_whatever_lies_beside_it(model_in, sidecars, reply):
    beside = {
        ANTIREZ_MTP: sidecars["ds4"],
        "eagle3-m-Q8_0.gguf": sidecars["eagle3"],
        "mtp-m-Q8_0.gguf": sidecars["nextn"],
        "m-BF16-imatrix.gguf": sidecars["imatrix"],
        "MMPROJ-F16.gguf": b"?",
    }
    assert_fails(model_in(beside), 2, "no .gguf model", "drafter")
    assert model_in({"m-MTP-IQ2XXS-imatrix.gguf": WHOLE}).stdout == reply
    assert_fails(model_in({}, ANTIREZ_MTP), 2, ANTIREZ_MTP, "drafter", "not a model")


@pytest.mark.parametrize("name", ["", "M.Q4_K_M.gguf.part1of2", "M.Q4_K_M.gguf.part2of2"])
def test_parts_in_a_folder_are_explained(model_in, reply, tmp_path, name):
    follow_advice(model_in(in_parts("M.Q4_K_M.gguf", WHOLE, 2), name), tmp_path / "my folder")
    assert model_in({}).stdout == reply


def test_parts_in_a_folder_count_as_a_model(model_in):
    assert_fails(model_in({"M.Q2_K.gguf": OTHER, **in_parts("M.Q4_K_M.gguf", WHOLE, 2)}), 2, "2 models")
