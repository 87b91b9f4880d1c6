"""Real servers on loopback, and the official client."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from fuseline.serve.app import make_app
from fuseline.serve.models import open_service
from fuseline.serve.options import Options
from fuseline.serve.server import bind, make_server

NAME = "tiny"
PATIENCE = 300  # seconds, after which a test that hangs fails


class Server:
    def __init__(self, port, api_key=None):
        self.port, url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, **settings):
        settings = {"model": NAME, "temperature": 0, "max_tokens": 12} | settings
        return self.client.chat.completions.create(messages=messages, **settings)

    def complete(self, prompt, **settings):
        settings = {"model": NAME, "temperature": 0} | settings
        return self.client.completions.create(prompt=prompt, **settings)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == name)
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def send(self, path, body, length=None):
        """A connection that has sent a request, and takes in little of the answer unless read."""
        data = body if isinstance(body, bytes) else json.dumps({"model": NAME} | body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "It never came to that."
        time.sleep(0.01)


@contextmanager
def in_thread(model, api_key=None, **options):
    service = open_service(Options(str(model), NAME, "cpu", **options))
    with bind("127.0.0.1", 0, api_key) as listener:
        listener.listen()
        server = Server(listener.getsockname()[1], api_key)
        server.service, server.uvicorn = service, make_server(make_app(service, api_key))
        (thread := threading.Thread(target=server.uvicorn.run, args=([listener],))).start()
        try:
            yield server
        finally:
            server.uvicorn.should_exit = True
            thread.join()


@contextmanager
def as_command(model, *options, name=NAME):
    """Afterwards it has `log`, which is all that the command printed."""
    command = [sys.executable, "-m", "fuseline", "serve", model, "--device", "cpu", "--port", "0"]
    command += [*options, *(["--name", name] if name else [])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        log = ""
        try:
            while not (found := re.search(r"Serving .* at http://127.0.0.1:(\d+)/v1", log)):
                log += (line := process.stdout.readline())
                assert line, log
            server = Server(int(found[1]))
            server.process = process
            yield server
            process.send_signal(signal.SIGTERM)
            server.log = log + process.communicate(timeout=PATIENCE)[0]
            assert process.returncode == 0, server.log
        finally:
            process.kill()
