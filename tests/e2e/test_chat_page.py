"""The chat page, in Chromium."""

import re
import time

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from agent import AGENT_TEMPLATE, PLAN, THINK, said
from browser import LOOKS, Page, start_chromium
from harness import wait_for
from page_proxy import PageProxy, Stream, refusal
from scripted import Scripted

COMPLETIONS = "/v1/chat/completions"
CODE = 'if (a < b && c) print("<b>' + "wide " * 40 + '");'
MARKDOWN = f"""\
# Title
Some **bold** text, `code` and [a link](https://example.invalid/page).

3. three
4. four

- [x] done

| left | right |
|---|--:|
| one<br>two | {"wide" * 40} |

```c++
{CODE}
```"""
# AWAY stands for another loopback server of the test's.
HOSTILE = """\
<script>window.harmed = 1</script>

<img src="AWAY/tag.png" onerror="window.harmed = 1"> <img src="/own.png">
<svg onload="window.harmed = 1"></svg>

<iframe src="AWAY/frame"></iframe><link rel="stylesheet" href="AWAY/sheet">
<style>@import "AWAY/import";</style>

<meta http-equiv="refresh" content="0;url=AWAY/refresh">
<form id="send" action="AWAY/form"><input autofocus></form>

In a line: <kbd><video poster="AWAY/poster"></kbd> <b style="background:url(AWAY/style)">bold</b>

![a cat](AWAY/cat.png) ![](/own.png) ![x" onerror="window.harmed = 1](data:image/png;base64,AAAA)

[script](javascript:window.harmed=1) [spelled](java&#115;cript:window.harmed=1) [own](/metrics)

```"><img src=AWAY/language.png>
</code></pre><img src="AWAY/code.png">
```"""


class Chat(Page):
    def wait_until_idle(self):
        wait_for(lambda: self("!byId('send').disabled && byId('send').textContent === 'Send'"), "Send")

    def send(self, *keys):
        self.wait_until_idle()
        self.find("#prompt").send_keys(*keys, Keys.ENTER)

    def ask(self, *keys):
        self.send(*keys)
        self.wait_until_idle()

    def press(self, label, index=-1):
        self.browser.find_elements("xpath", f"//button[.='{label}']")[index].click()

    def turns(self):
        return self.texts(".user > p, .content")

    def facts(self):
        return [text.replace("\n", " · ") for text in self.texts(".facts")]

    def wait_for_text(self, selector, text):
        wait_for(lambda: any(text in each for each in self.texts(selector)), repr(text))

    def reload(self):
        self.browser.refresh()
        self.wait_until_idle()

    def paste(self):
        """What the clipboard holds."""
        self.find("#prompt").send_keys(Keys.CONTROL, "a", "v")
        return self("byId('prompt').value")


@pytest.fixture(scope="module")
def chromium():
    with start_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Scripted(
        tmp_path_factory.mktemp("chat"), {"think": [*THINK, "It is", " **sunny**."]}, AGENT_TEMPLATE
    )


@pytest.fixture(scope="module")
def server(serve_for_module, model):
    return serve_for_module(model.path, "--set=model.context=1024")


@pytest.fixture
def proxy(chromium, server):
    with PageProxy(server) as proxy:
        yield proxy
        chromium.get("about:blank")
        # A later test may get the same port.
        chromium.execute_cdp_cmd(
            "Storage.clearDataForOrigin", {"origin": proxy.url, "storageTypes": "local_storage"}
        )


def next_reply(proxy, model="a"):
    proxy.answers[COMPLETIONS] = Stream(model)
    return proxy.answers[COMPLETIONS]


def asked(proxy):
    return [body for path, body in proxy.requests if path == COMPLETIONS]


def test_a_conversation_is_cached_and_survives_a_reload(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    page.press("System prompt")
    page.find("#system").send_keys("Be brief. " * 8)
    page.ask("Weather?")
    page.ask("And", Keys.SHIFT, Keys.ENTER, Keys.NULL, "<b>then</b>?")
    turns = ["Weather?", "It is sunny.", "And\n<b>then</b>?", "It is sunny."]
    assert page.turns() == turns
    assert asked(proxy)[1]["messages"] == [
        *said(("system", "Be brief. " * 8), ("user", "Weather?")),
        {"role": "assistant", "content": "It is **sunny**.", "reasoning_content": PLAN},
        *said(("user", turns[2])),
    ]
    facts = page.facts()
    pattern = r"scripted · \d+ tokens at [\d.]+ tok/s · (\d+) of \d+ prompt tokens cached · prefill [\d.]+ s"
    assert int(re.fullmatch(pattern, facts[1])[1]) > 64
    assert "It is sunny." in page.text("announcement")

    page.reload()
    assert (page.turns(), page.facts()) == (turns, facts)
    assert page("byId('system').value") == "Be brief. " * 8
    assert PLAN not in page.texts("main")[0]
    page.find("summary").click()
    page.wait_for_text("details", PLAN)
    page.press("New chat")
    page.press("Undo")
    assert page.turns() == turns
    page.press("New chat")
    page.reload()
    assert page.turns() == []
    page.assert_sound("light")


def test_the_pages_link_to_each_other_and_share_the_key(chromium, serve, model):
    server = serve(model.path, "--set=server.api_key=open:sesame")
    assert server.get("/chat").headers["WWW-Authenticate"].startswith("Basic")
    page = Chat(chromium, server.url.replace("//", "//anyone:open%3Asesame@"))
    chromium.get(server.url)  # The browser now holds the key, as if it had been typed.
    chromium.find_element("link text", "Chat").click()
    page.ask("Hi")
    assert page.turns() == ["Hi", "It is sunny."]
    page.press("New chat")
    chromium.find_element("link text", "Dashboard").click()
    page.wait_for_text("#decode", "tok/s")
    chromium.get("about:blank")


@LOOKS
def test_markdown_is_laid_out_and_copied(chromium, proxy, scheme, width):
    page = Chat(chromium, f"{proxy.url}/chat", scheme, width)
    next_reply(proxy).say(MARKDOWN).finish("length")
    page.ask("Show me")
    assert page.texts(
        ".content :is(h1, strong, p > code, ol[start='3'], ul, th[align=right], td:first-child)"
    ) == [*("Title", "bold", "code", "three\nfour", "☑ done", "right", "one\ntwo")]
    assert page.count("a[href='https://example.invalid/page'][target=_blank][rel~=noreferrer]") == 1
    assert page.texts(".caption span, pre") == ["c++", CODE]
    assert page.facts() == [
        "a · 9 tokens at 12.3 tok/s · 30 of 40 prompt tokens cached · prefill 0.25 s"
        " · cut off at the token limit"
    ]
    assert page("byId('log').scrollWidth <= byId('log').clientWidth")
    page.press("Copy", 0)
    page.wait_for_text(".caption", "Copied")
    assert page.paste() == CODE
    page("Object.defineProperty(navigator, 'clipboard', {}) && null")  # as over plain HTTP
    page.press("Copy")
    assert page.paste() == MARKDOWN
    page.assert_sound(scheme)


@pytest.mark.parametrize("has_policy", [True, False])
def test_a_hostile_reply_runs_and_fetches_nothing(chromium, proxy, server, has_policy):
    if not has_policy:
        proxy.headers.remove("Content-Security-Policy")
    with PageProxy(server) as away:
        text = HOSTILE.replace("AWAY", away.url)
        page = Chat(chromium, f"{proxy.url}/chat")
        reply = next_reply(proxy, "<img src=/own.png>").say(text, "reasoning_content")
        page.send("Hi")
        page.wait_for_text("summary", "Thinking")
        page.find("summary").click()
        for start in range(0, len(text), 23):  # Half a tag is drawn too.
            reply.say(text[start : start + 23])
            page.browser.execute_async_script("requestAnimationFrame(arguments[0])")
        reply.finish()
        page.wait_until_idle()
        assert ["<script>window.harmed = 1</script>" in part for part in page.texts(".markdown")] == [
            True
        ] * 2
        tags = page("[...document.querySelectorAll('.markdown *')].map((node) => node.localName)")
        assert set(tags) == {"div", "p", "br", "a", "span", "button", "pre", "code"}
        links = page("[...document.querySelectorAll('main a[href]')].map((link) => link.href)")
        assert all(link.startswith(away.url) for link in links)
        assert page.texts(".content a[href$='/cat.png']") == ["Image: a cat"]
        assert page("window.harmed") is None
        page.assert_sound("light")  # So the policy had nothing to block.
        assert away.requests == []
    assert {path for path, _ in proxy.requests} == {"/chat", "/v1/models", COMPLETIONS}


@pytest.mark.parametrize("mark", [">", "*a "])
def test_a_reply_too_deep_or_too_slow_to_parse_is_shown_as_text(chromium, proxy, mark):
    page = Chat(chromium, f"{proxy.url}/chat")
    text = mark * 20000 + "**end**"
    next_reply(proxy).say(text).finish()
    page.ask("Hi")
    assert page.turns() == ["Hi", text]
    page.assert_sound("light")


def test_the_cleaner_and_the_policy_each_hold_alone(chromium, proxy, server):
    with PageProxy(server) as away:
        page = Chat(chromium, f"{proxy.url}/chat")
        script = (
            "const nodes = cleanBlock(arguments[0]).querySelectorAll('*');"
            "return [...nodes].map((node) => node.cloneNode().outerHTML)"
        )
        markup = (
            HOSTILE.replace("AWAY", away.url) + "<p id=log onclick=alert(1)><a href=javascript:alert(1)>x"
        )
        assert chromium.execute_script(script, markup) == ["<p></p>", "<a></a>"]
        failed = chromium.execute_async_script(
            "Object.assign(new Image(), {onerror: () => arguments[1](true), src: arguments[0]})", away.url
        )
        assert (failed, away.requests) == (True, [])
    assert "TrustedHTML" in page("(() => { try { log.innerHTML = '<p>' } catch (e) { return e.message } })()")
    policy = server.get("/chat").headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy


def test_stop_edit_and_retry(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    reply = next_reply(proxy).say("Half")
    page.send("One")
    page.wait_for_text(".content", "Half")
    page.find("#prompt").send_keys("Two", Keys.ENTER)  # One reply at a time.
    page.press("Stop")
    wait_for(reply.abandoned.is_set, "the connection to close")
    assert page.facts() == ["a · stopped"]
    next_reply(proxy).say("Second").finish()
    page.ask()
    assert page.turns() == ["One", "Half", "Two", "Second"]

    next_reply(proxy).say("Again").finish()
    page.press("Retry")
    page.wait_until_idle()
    assert page.turns() == ["One", "Half", "Two", "Again"]
    assert asked(proxy)[2] == asked(proxy)[1]

    page.press("Edit", 0)
    chromium.switch_to.active_element.send_keys(" less", Keys.ESCAPE)
    assert page.turns()[0] == "One"
    reply = next_reply(proxy).say("Edited")
    page.press("Edit", 0)
    chromium.switch_to.active_element.send_keys(" more", Keys.ENTER)
    page.wait_for_text(".content", "Edited")
    chromium.switch_to.active_element.send_keys(Keys.ESCAPE)
    wait_for(reply.abandoned.is_set, "Escape to stop the reply")
    assert page.turns() == ["One more", "Edited"]
    assert asked(proxy)[3]["messages"] == said(("user", "One more"))
    page.press("Undo")
    assert page.turns() == ["One", "Half", "Two", "Again"]

    next_reply(proxy).say("Unfinished")
    page.send("Three")
    page.wait_for_text(".content", "Unfinished")
    page.reload()
    assert page.turns()[-2:] == ["Three", "Unfinished"]


def test_enter_sends_neither_a_blank_nor_an_input_methods_candidate(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    page.ask(" ")
    page.find("#prompt").send_keys("にほん")
    for mark in ("isComposing: true", "keyCode: 229"):
        page(f"byId('prompt').dispatchEvent(new KeyboardEvent('keydown', {{key: 'Enter', {mark}}}))")
    assert (page.turns(), page("byId('prompt').value")) == ([], " にほん")


def test_an_error_shows_the_servers_message_and_loses_nothing(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    page("byId('prompt').value = 'long '.repeat(300)")
    page.ask()
    assert "1024" in page.texts("article .trouble")[0]
    assert page.turns()[0] == ("long " * 300).strip()
    for end, message in [
        (lambda reply: reply.event(error={"message": "the <b>disk</b> failed"}), "the <b>disk</b> failed"),
        (lambda reply: reply, "The connection closed before the reply ended."),
    ]:
        end(next_reply(proxy).say("So far")).close()
        page.press("Retry")
        page.wait_until_idle()
        assert page.texts(".content, article .trouble") == ["So far", message]
    page.assert_sound("light", refusals=True)


def test_storage_that_is_damaged_full_or_changed_by_another_tab(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    page("localStorage.setItem('moraine.chat', '{\"messages\": [null')")
    page.reload()
    first = chromium.current_window_handle
    chromium.switch_to.new_window("tab")
    Chat(chromium, f"{proxy.url}/chat").ask("From the other tab")
    chromium.close()
    chromium.switch_to.window(first)
    page.wait_for_text(".content", "It is sunny.")
    page("(Storage.prototype.setItem = () => { throw new Error('full'); }) && null")
    page.ask("Hi")
    assert len(page.turns()) == 4
    assert "will not survive a reload" in page.text("unsaved")


def test_the_log_follows_a_reply_unless_the_user_scrolled_up(chromium, proxy):
    page = Chat(chromium, f"{proxy.url}/chat")
    reply = next_reply(proxy)
    page.send("Hi")

    def grow(word):
        reply.say(f"{word}\n\n" * 40)
        wait_for(lambda: page.texts(".content p").count(word) == 40, word)
        return page("log.scrollHeight - log.scrollTop - log.clientHeight")

    assert grow("first") < 2
    page("getSelection().selectAllChildren(document.querySelector('.content p'))")
    page("log.scrollTop = 100")
    assert grow("second") > 1000
    assert page("[log.scrollTop, String(getSelection()).trim()]") == [100, "first"]
    page.find("#latest").click()
    assert grow("third") < 2
    assert page.texts("#latest") == []


def test_the_page_waits_for_the_server_and_for_a_model_to_load(chromium, proxy):
    proxy.answers["/v1/models"] = refusal(503, "the model is loading")
    started = time.monotonic()
    page = Chat(chromium, f"{proxy.url}/chat")
    page.wait_for_text("#notice", "the model is loading")
    page.find("#prompt").send_keys("Early", Keys.ENTER)
    models = [
        {"id": "a"},
        {"id": "vectors", "capabilities": ["embedding"], "loaded": True},
        {"id": "b", "capabilities": ["completion"], "loaded": False},
    ]
    proxy.answers["/v1/models"] = (200, {"data": models})
    page.wait_until_idle()
    assert [path for path, _ in proxy.requests].count("/v1/models") <= 1 + time.monotonic() - started
    assert (page.turns(), page.text("notice")) == ([], "")
    choice = Select(page.find("#model"))
    assert [option.text for option in choice.options] == ["a", "b (not loaded)"]

    choice.select_by_value("b")
    proxy.answers["/status"] = (
        200,
        {"loading": {"task": "loading", "bytes": 10, "done": 4, "seconds_left": 7}},
    )
    reply = next_reply(proxy, "b")
    page.send()
    page.wait_for_text(".waiting", "Loading b: 40%, 0:07 left")
    models[2]["loaded"] = True
    reply.say("Here").finish()
    wait_for(lambda: page.text("model") == "ab", "the list to be refreshed")
    assert (asked(proxy)[0]["model"], page.turns(), page.texts(".waiting")) == ("b", ["Early", "Here"], [""])
    page.reload()
    assert page("byId('model').value") == "b"

    proxy.answers["/v1/models"] = (200, {"data": models[1:2]})
    chromium.refresh()
    page.wait_for_text("#notice", "None of this server's models can chat.")
    assert page("byId('send').disabled")
