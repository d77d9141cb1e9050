"""The report and the dashboard, in Chromium."""

import re

import pytest
from selenium.webdriver.support.select import Select

from browser import LOOKS, Page, start_chromium
from harness import DEVICES, MODELS, wait_for
from page_proxy import PageProxy, refusal
from scripted import ENDLESS, Scripted

MARKUP = "<img src=x onerror=alert(1)><!--<script>{{data}}&amp;"
LOADING = {"task": "loading", "bytes": 8 << 30, "done": 2 << 30, "seconds_left": 3725}


@pytest.fixture(scope="module")
def chromium():
    with start_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def report(moraine, tmp_path_factory):
    def write(fixture, *arguments):
        folder = tmp_path_factory.mktemp("report")
        (folder / f"{MARKUP}.gguf").symlink_to(MODELS / f"{fixture}.gguf")
        assert moraine("profile", folder / f"{MARKUP}.gguf", "--output", folder, *arguments).returncode == 0
        return (folder / "report.html").as_uri()

    return write


@pytest.fixture(scope="module")
def hybrid_report(report):
    settings = [f"gpu.devices={DEVICES['emulated']}", "experts.vram=200KiB", "kv.vram=0", "kv.host=0"]
    return report("mixtral", *(f"--set={setting}" for setting in settings), "--generate=16")


@LOOKS
def test_the_report_shows_every_chart(chromium, hybrid_report, scheme, width):
    page = Page(chromium, hybrid_report, scheme, width)
    page.assert_sound(scheme)
    assert page.text("model") == MARKUP
    assert page("performance.getEntriesByType('resource').length") == 0
    for lane in ("gpu", "link", "disk"):
        assert page.count(f"#decode-timeline [data-lane={lane}] title") > 0
    assert page.count("#prefill-timeline [data-lane=gpu] title") > 0
    assert page.count("#decode-layers rect") >= 2
    assert (
        page.count("#curve polyline") == page.count("#curve circle") == page.count("#occupancy polyline") == 1
    )
    assert page("byId('heat').getContext('2d').getImageData(0, 0, 4, 2).data.some(Boolean)")


@pytest.mark.parametrize("generate", [0, 4])
def test_the_report_of_a_dense_model_on_the_cpu_leaves_out_what_it_lacks(chromium, report, generate):
    page = Page(chromium, report("llama", "--set=gpu.devices=none", f"--generate={generate}", "--prompt=20"))
    page.assert_sound("light")
    assert page.count("[data-experts][hidden]") == 2
    assert page("byId('decode').hidden") == (generate == 0)


@LOOKS
def test_the_dashboard_counts_a_request(chromium, serve, tmp_path, scheme, width):
    model = Scripted(tmp_path).path.rename(tmp_path / f"{MARKUP}.gguf")
    server = serve(model, "--set=server.api_key=open:sesame")
    assert server.get("/").headers["WWW-Authenticate"].startswith("Basic")
    page = Page(chromium, server.url.replace("//", "//anyone:open%3Asesame@"), scheme, width)
    wait_for(lambda: page.text("model") == MARKUP, "the first status")
    assert "Nothing yet" in page.text("decode")
    assert page.texts("#choice, #idle, #progress") == []
    assert (
        server.post("/v1/completions", ENDLESS | {"max_tokens": 4}, {"x-api-key": "open:sesame"}).status
        == 200
    )
    wait_for(lambda: "CPU: attention and dense layers" in page.text("decode"), "the balance")
    assert page(
        "performance.getEntriesByType('resource').every((r) => new URL(r.name).host == location.host)"
    )
    page.assert_sound(scheme)
    chromium.get("about:blank")


@pytest.fixture(scope="module")
def server(serve_for_module, scripted):
    return serve_for_module(scripted.path)


@pytest.fixture
def proxy(chromium, server):
    with PageProxy(server) as proxy:
        yield proxy
        chromium.get("about:blank")


def bars(page):
    """Each progress bar's words, and the percentage of it that is filled."""
    return page(
        """[...document.querySelectorAll('[role=progressbar]')]
          .filter((bar) => bar.checkVisibility())
          .map((bar) => [bar.innerText.replaceAll('\\n', ' | '), bar.querySelector('.bar')])
          .map(([words, bar]) => [words, Math.round(100 * bar.firstChild.offsetWidth / bar.offsetWidth)])"""
    )


def test_the_dashboard_shows_the_first_load_and_then_the_model(chromium, proxy):
    proxy.answers["/status"] = refusal(503, "the model is loading", loading={})
    page = Page(chromium, proxy.url, "dark", 360)
    assert wait_for(lambda: bars(page), "a bar") == [["Loading | starting", 0]]
    proxy.answers["/status"] = refusal(503, "the model is loading", loading=LOADING)
    wait_for(lambda: bars(page) == [["Loading: 8 GiB | 25%, 1:02:05 left", 25]], "the load's progress")
    assert page.count("[role=progressbar][aria-valuenow='25']") == 1
    assert (len(page.texts("section")), page.text("trouble")) == (1, "")
    page.assert_sound("dark", refusals=True)
    del proxy.answers["/status"]
    wait_for(lambda: page.text("model") == "scripted", "the model")
    assert bars(page) == []
    assert page.find("#history svg").size["width"] > 250
    proxy.answers["/status"] = (502, "<h1>Bad Gateway</h1>")
    assert wait_for(lambda: page.text("trouble"), "the error") == "No status from the server: HTTP status 502"


def test_the_dashboard_has_a_bar_for_each_prompt_and_for_a_further_load(chromium, proxy, server):
    prompts = [
        {"tokens": 8000, "done": 6000, "seconds": 9, "seconds_left": 2.1},
        {"tokens": 500, "done": 0, "seconds": 0, "seconds_left": 59.5},
    ]
    busy = {"prompts": prompts, "loading": LOADING | {"seconds_left": None}}
    proxy.answers["/status"] = (200, server.get("/status").json() | busy)
    page = Page(chromium, proxy.url)
    assert wait_for(lambda: bars(page), "the bars") == [
        ["Loading: 8 GiB | 25%", 25],
        ["Reading a prompt: 8000 tokens | 75%, 0:03 left", 75],
        ["Reading a prompt: 500 tokens | 0%, 1:00 left", 0],
    ]
    assert page.texts("#decode")
    page.assert_sound("light")


def test_the_dashboard_follows_a_real_prefill(chromium, serve, scripted):
    server = serve(scripted.path, "--set=model.context=200000", "--set=cpu.threads=1")
    with server.start("/v1/completions", {"prompt": "x" * 190000}):
        page = Page(chromium, server.url)
        [[words, _]] = wait_for(lambda: bars(page), "the bar")
    assert re.fullmatch(r"Reading a prompt: 19000\d tokens \| \d+%, [\d:]+ left", words)
    wait_for(lambda: not bars(page), "the bar to go")
    page.assert_sound("light")
    chromium.get("about:blank")


def test_the_dashboard_offers_the_loaded_models_and_says_when_there_is_none(chromium, proxy, server):
    def listing(*loaded):
        return [{"name": name, "loaded": name in loaded, "kind": "chat"} for name in ("a", "b&c", "d")]

    status = server.get("/status").json() | {"model": "a", "models": listing("a", "b&c")}
    proxy.answers["/status"] = (200, status)
    proxy.answers["/status?model=b%26c"] = (200, status | {"model": "b&c", "context": 77})
    page = Page(chromium, proxy.url)
    wait_for(lambda: page.text("model") == "a", "the default model")
    choice = Select(page.find("#choice"))
    assert [option.text for option in choice.options] == ["a", "b&c"]
    choice.select_by_value("b&c")
    wait_for(lambda: page.text("model") == "b&c", "the chosen model")
    assert "a context of 77 tokens" in page.text("machine")
    assert page("samples.every((sample) => sample.model === 'b&c')")

    proxy.answers["/status"] = (200, {"models": listing(), "request_memory": status["request_memory"]})
    proxy.answers["/status?model=b%26c"] = refusal(404, "not loaded")
    wait_for(lambda: page.text("model") == "Moraine", "the models to go")
    assert page.texts("section, select") == ["No model is loaded. A request for one loads it."]
    assert page.text("trouble") == page.text("machine") == ""
    page.assert_sound("light", refusals=True)
