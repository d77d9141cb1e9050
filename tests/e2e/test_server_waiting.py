"""What a client sees while it waits, and how long the server waits for a client."""

import http.client
import json
import select
import socket
from contextlib import ExitStack, contextmanager

import anthropic
import ollama
import pytest

from agent import HI, PATHS, Answer, error_message, read_answer, request_body, stream_events
from harness import begin_reply, post_bytes
from scripted import COMPLETIONS, ENDLESS, HELLO, LONG_CONTEXT

ONE_AT_A_TIME = (*LONG_CONTEXT, "--set=server.parallel=1")
BEATS = {
    "chat": b": working\n",
    "responses": b"event: response.in_progress\n",
    "anthropic": b"event: ping\n",
    "ollama": b'"content":""},"done":false}\n',
}


@pytest.fixture(scope="module")
def server(serve_for_module, scripted):
    return serve_for_module(scripted.path, *ONE_AT_A_TIME, "--set=server.heartbeat=0.02")


@pytest.fixture(scope="module")
def impatient(serve_for_module, scripted):
    """It has no heartbeat within a test's time."""
    return serve_for_module(
        scripted.path, *ONE_AT_A_TIME, "--set=server.client_timeout=0.2", "--set=server.heartbeat=600"
    )


@contextmanager
def occupied(server):
    """Other requests stay in the queue meanwhile."""
    # An earlier request still counts as running just after its last byte, and would be taken for this one.
    server.wait_for_load(0, 0)
    with server.start(COMPLETIONS, ENDLESS):
        server.wait_for_load(1, 0)
        yield


@pytest.mark.parametrize("protocol", PATHS)
def test_a_queued_stream_gets_its_headers_at_once(impatient, protocol):
    with occupied(impatient):
        connection = impatient.start(PATHS[protocol], request_body(protocol, stream=True))
        response = begin_reply(connection)
        assert response.status == 200
        impatient.wait_for_load(1, 1)
    with connection:
        assert read_answer(protocol, response.read(), True) == Answer(HELLO)


@pytest.mark.parametrize("protocol", PATHS)
def test_heartbeats_have_the_protocols_form(server, protocol):
    received = b""
    with occupied(server):
        connection = server.start(PATHS[protocol], request_body(protocol, stream=True))
        response = begin_reply(connection)
        while received.count(BEATS[protocol]) < 4:
            line = response.readline()
            assert line
            received += line
    with connection:
        received += response.read()
    assert read_answer(protocol, received, True) == Answer(HELLO)
    if protocol == "ollama":
        assert len(stream_events(received)) == received.count(b"\n")


def test_the_official_clients_read_past_heartbeats(server):
    """Each stream is entered while it is queued, and read after a later one has had its heartbeats."""
    client = server.openai_client()
    messages = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0).messages
    with ExitStack() as streams:
        with occupied(server):
            chat = streams.enter_context(client.chat.completions.stream(model="any", messages=HI))
            response = streams.enter_context(client.responses.stream(model="any", input="Hi"))
            message = streams.enter_context(messages.stream(model="any", messages=HI, max_tokens=9))
            lines = ollama.Client(server.url).chat("any", HI, stream=True)
            assert [next(lines).message.content for _ in range(4)] == 4 * [""]
        assert chat.get_final_completion().choices[0].message.content == HELLO
        assert response.get_final_response().output_text == HELLO
        assert message.get_final_text() == HELLO
        assert "".join(line.message.content for line in lines) == HELLO


@pytest.mark.parametrize(("path", "member"), [(PATHS["chat"], "choices"), ("/v1/embeddings", "data")])
def test_a_whole_reply_that_is_late_is_led_by_spaces(server, path, member):
    with occupied(server):
        connection = server.start(path, {"messages": HI, "input": "Hi"})
        response = begin_reply(connection)
        assert (response.status, response.headers["Content-Type"]) == (200, "application/json")
        assert response.read(2) == b"  "
    with connection:
        assert len(json.loads(response.read())[member]) == 1


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "ollama"])
@pytest.mark.parametrize(("cut_after", "word"), [(b"Host: ", "headers"), (b'{"model"', "body")])
def test_a_request_that_stalls_gets_408(impatient, protocol, cut_after, word):
    start, cut, _ = post_bytes(PATHS[protocol], request_body(protocol)).partition(cut_after)
    with impatient.open_socket() as connection:
        connection.sendall(start + cut)
        response = begin_reply(connection)
        assert response.status == 408
        assert word in error_message(protocol, json.loads(response.read()))


def test_trickling_does_not_extend_the_time(impatient):
    with impatient.open_socket() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
        for _ in range(2000):
            if select.select([connection], [], [], 0.02)[0]:
                break
            connection.sendall(b"x")
        else:
            pytest.fail("the server kept waiting")
        assert begin_reply(connection).status == 408


def test_an_idle_connection_is_closed(impatient):
    with impatient.open_socket() as fresh, impatient.start(COMPLETIONS, {"prompt": "Hi"}) as used:
        response = begin_reply(used)
        assert (response.headers["Connection"], bool(response.read())) == ("keep-alive", True)
        assert fresh.recv(1) == used.recv(1) == b""


def test_a_client_that_stops_reading_loses_its_request(impatient):
    impatient.wait_for_load(0, 0)
    with impatient.start(COMPLETIONS, {**ENDLESS, "stream": True, "logprobs": 20}) as stalled:
        assert stalled.recv(1, socket.MSG_PEEK)
        impatient.wait_for_load(0, 0)
        with pytest.raises(http.client.IncompleteRead):
            begin_reply(stalled).read()


def test_a_template_that_runs_away_is_refused(serve, scripted, tmp_path):
    template = tmp_path / "slow.jinja"
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template.write_text(
        "{% if messages[0].content == 'loop' %}" + loops + "{% endif %}{{ messages[0].content }}"
    )
    server = serve(scripted.path, f"--set=model.chat_template={template}")
    refused = server.post(PATHS["chat"], {"messages": [{"role": "user", "content": "loop"}]})
    assert (refused.status, refused.json()["error"]["param"]) == (400, "messages")
    assert "steps" in refused.json()["error"]["message"]
    assert server.post(PATHS["chat"], {"messages": HI}).status == 200
