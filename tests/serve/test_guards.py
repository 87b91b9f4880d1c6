"""Who may call, how much, and what a client that misbehaves can hold up."""

import asyncio
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

from fuseline.serve import limits
from fuseline.serve.app import make_app
from fuseline.serve.guard import is_loopback
from tests.serve.servers import NAME, PATIENCE, Server, as_command, in_thread, wait_until
from tests.serve.test_protocol import CHAT, COMPLETIONS, HI, schema
from tests.serve.test_text import command
from tests.serve.tiny import END, SLOTS

pytestmark = pytest.mark.xdist_group("serve")
LONG = {"prompt": "a", "max_tokens": 1000, "logit_bias": {str(END): -100}}


def test_another_address_needs_a_key(tiny, monkeypatch):
    def refuse(_, address):
        raise OSError(0, f"it tried {address}")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    monkeypatch.delenv("FUSELINE_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        result = command("serve", tiny.file, "--host", host)
        assert result.exit_code == 1 and "needs an API key" in result.stderr
    assert "not empty" in command("serve", tiny.file, "--host", "::", "--api-key", "").stderr
    assert "it tried ('127.0.0.1', 8000)" in command("serve", tiny.file).stderr
    monkeypatch.setenv("FUSELINE_API_KEY", "secret")
    assert "it tried ('::', 8000)" in command("serve", tiny.file, "--host", "::").stderr
    assert all(map(is_loopback, ("localhost", "127.0.0.2", "::1")))


def test_behind_a_router_a_distant_caller_needs_a_key_too(server):
    async def status(peer):
        transport = httpx.ASGITransport(make_app(server.service), client=(peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.get("/v1/models")).status_code

    assert [asyncio.run(status(x)) for x in ("127.0.0.1", "192.0.2.1")] == [200, 403]


def test_the_key(tiny):
    with in_thread(tiny.file, "secret") as server:
        assert server.chat(HI, extra_headers={"Host": "gpu.example"}).usage.completion_tokens == 12
        with pytest.raises(openai.AuthenticationError):
            Server(server.port, "secre").chat(HI)
        paths = "/health", "/metrics", "/v1/models", "/absent"
        assert [server.http.get(x).status_code for x in paths] == [200, 401, 401, 401]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example:80"},
    ],
    ids=str,
)
def test_a_web_page_cannot_call(server, headers):
    for method in ("POST", "OPTIONS"):
        response = server.http.request(
            method, CHAT, json={"model": NAME, "messages": HI}, headers=headers
        )
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_the_size_of_a_body(server, monkeypatch):
    with server.send(CHAT, b"", limits.BODY_BYTES + 1) as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"
    with pytest.raises(openai.APIStatusError, match="over 32 MiB"):
        server.complete("a" * limits.BODY_BYTES)
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert server.http.post(CHAT, content=iter([b" " * 60] * 2)).status_code == 413
    assert server.http.post(CHAT, content=iter([b" " * 50] * 2)).status_code == 400


def test_the_size_of_the_headers(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as endless:
        endless.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(limits.HEADER_BYTES + 1, b"a"))
        assert endless.recv(12) == b"HTTP/1.1 400"


class Gate:
    """A constraint that allows all, once it is opened. Until then the scheduler stands still."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def fill(self, mask):
        self.reached.set()
        self.opened.wait(PATIENCE)
        mask[:] = 0xFFFFFFFF

    def accept(self, token):
        pass


@contextmanager
def halted(lm):
    reply = lm.submit([5], 2, constraint=(gate := Gate()))
    try:
        assert gate.reached.wait(PATIENCE)
        yield
    finally:
        gate.opened.set()
        list(reply)


def pending(lm):
    return lm.load.running + lm.load.waiting


def test_a_full_queue_answers_429(server, tiny, monkeypatch):
    lm = server.service.lm
    monkeypatch.setattr(lm, "max_waiting", 2)
    with ThreadPoolExecutor(1) as pool:
        with halted(lm):
            accepted = pool.submit(server.complete, "a", n=2)
            wait_until(lambda: pending(lm) == 3)
            with pytest.raises(openai.RateLimitError) as caught:
                server.complete("a", n=SLOTS)
            assert caught.value.response.headers["retry-after"] == "1"
        assert [x.text for x in accepted.result().choices] == [tiny.text("a", 16)] * 2


def test_choices_that_could_never_fit_answer_400(server, monkeypatch):
    monkeypatch.setattr(server.service.lm, "max_waiting", 2)
    for prompt, n, param in [("a", SLOTS + 3, "n"), (["a"] * (SLOTS + 3), 1, "prompt")]:
        with pytest.raises(openai.BadRequestError, match=r"7 choices.* 4 replies.* 2 in") as caught:
            server.complete(prompt, n=n)
        assert caught.value.param == param
    assert len(server.complete("a", n=SLOTS + 2).choices) == SLOTS + 2


def test_a_slow_grammar_is_stopped(server, monkeypatch):
    late = {"regex": "[0-9]{20}(" + ".?" * 8000 + ")*"}  # whose 21st mask would take a minute
    with pytest.raises(openai.BadRequestError, match="8,003 groups and repetitions"):
        server.complete("a", extra_body=late)
    slow = schema({"patternProperties": {f"^{n}x.*a.{{9}}$": {} for n in range(1000)}})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "GRAMMAR_SECONDS", 0.05)
        for _ in range(5):  # more than there are threads for grammars
            with pytest.raises(openai.BadRequestError, match=r"over 0\.05 s to compile"):
                server.chat(HI, **slow)
    assert server.chat(HI, **schema({"const": 7})).choices[0].message.content == "7"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_reply(server, stream):
    lm, left = server.service.lm, lambda: server.metric("fuseline_requests_total", status="499")
    before = left(), server.metric("fuseline_generated_tokens_total")
    with halted(lm):
        with server.send(COMPLETIONS, LONG | {"stream": stream}):
            wait_until(lambda: pending(lm) == 2 and not server.metric("fuseline_jobs"))
        wait_until(lambda: left() == before[0] + 1)
    wait_until(lambda: pending(lm) == 0)
    assert server.metric("fuseline_generated_tokens_total") == before[1]


@contextmanager
def unread(server):
    """The server's end of a connection whose reply is far more than the buffers hold."""
    lm, connections = server.service.lm, server.uvicorn.server_state.connections
    with ExitStack() as stack:
        with halted(lm):
            idle = stack.enter_context(
                server.send(COMPLETIONS, LONG | {"stream": True, "logprobs": 20})
            )
            assert idle.recv(12) == b"HTTP/1.1 200"
            (own,) = (x for x in [*connections] if x.client[1] == idle.getsockname()[1])
            own.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
            )
        yield own


def test_a_client_that_stops_holds_nothing_up(server, tiny, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", PATIENCE)
    with unread(server) as connection:
        wait_until(lambda: connection.flow.write_paused and pending(server.service.lm) == 0)
        assert server.complete("a").choices[0].text == tiny.text("a", 16)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    with unread(server) as connection:
        wait_until(lambda: connection not in server.uvicorn.server_state.connections)
    with server.send(COMPLETIONS, b"{", 2) as unfinished:
        assert unfinished.recv(12) == b"HTTP/1.1 408"


def test_a_failure_is_reported_and_logs_no_prompt(server, monkeypatch, caplog):
    def fail(*_):
        raise ValueError("a private " + "prompt")

    monkeypatch.setattr("fuseline.serve.choices.Detokenizer.add", fail)
    with pytest.raises(openai.InternalServerError):
        server.chat(HI)
    with pytest.raises(openai.APIError, match="The server failed"):
        [*server.chat(HI, stream=True)]
    assert caplog.text.count("ValueError in") == 2 and "private prompt" not in caplog.text


def test_sigterm_lets_replies_finish(tiny):
    with as_command(tiny.file) as server:
        for model in ("private", NAME):
            server.http.post(f"{CHAT}?private", json={"model": model, "messages": "private"})
        options = {"stream": True, "stream_options": {"include_usage": True}, "n": 2 * SLOTS}
        chunks = server.complete(**LONG | options | {"prompt": "private"})
        server.process.send_signal(signal.SIGTERM)
        assert [*chunks][-1].usage.completion_tokens == 2 * SLOTS * 1000
        assert server.process.wait(PATIENCE) == 0
    assert "private" not in server.log


def test_unfinished_bodies_are_bounded_together(server, monkeypatch):
    monkeypatch.setattr(limits, "ARRIVING_BYTES", 100)
    with server.send("/v1/completions", b" " * 200, length=1000) as connection:
        assert b" 429 " in connection.recv(100)
    assert server.complete("Hi").choices
