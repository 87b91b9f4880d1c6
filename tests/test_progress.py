"""Long compiles show what they are doing, on a terminal only."""

import io
import time

import pytest
import torch

import fuseline
from fuseline import progress
from fuseline.compiler import compiled


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize(
    ("is_terminal", "quiet", "shown"), [(True, 0, True), (False, 0, False), (True, 999, False)]
)
def test_a_stage_is_shown(monkeypatch, is_terminal, quiet, shown):
    stream, build = Stream(is_terminal), compiled.build_module

    def slowly(*given):
        for _ in range(1000 if shown else 0):
            time.sleep(0 if "Building kernels" in stream.getvalue() else 0.01)
        return build(*given)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(compiled, "build_module", slowly)
    assert fuseline.compile(torch.neg, (torch.ones(()),), device="cpu")(torch.ones(())) == -1
    assert "Building kernels" in stream.getvalue() if shown else not stream.getvalue()
