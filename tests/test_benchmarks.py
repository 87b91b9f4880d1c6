"""The benchmark runner reports what it measured, and times nothing that is wrong."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.bench import Bench
from benchmarks.contenders import CONTENDERS
from tests.harness import run_python

# A script, because the workers run its top too.
BRIEFLY = """
import runpy
from benchmarks import timing
timing.ROUND_SECONDS["cpu"] = timing.SETTLE_SECONDS["cpu"] = 0.01
if __name__ == "__main__":
    runpy.run_module("benchmarks", run_name="__main__")
"""


def test_command_prints_a_table_and_writes_json(tmp_path):
    options = "--device", "cpu", "--no-torch-compile", "--tune", "--json", tmp_path / "results.json"
    script = tmp_path / "briefly.py"
    script.write_text(BRIEFLY)
    table = run_python(script, "call-tensor", *options, PYTHONPATH=Path(__file__).parents[1])
    results = json.loads((tmp_path / "results.json").read_text())["workloads"]["call-tensor"]
    assert list(results) == ["fuseline", "tuned", "eager"]
    assert results["fuseline"]["dispatches"] == 1
    assert results["fuseline"]["floor_ms"] > 0
    assert f"{results['fuseline']['median_ms']:.3f}" in table.splitlines()[-1]


def test_wrong_output_is_not_timed(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "wrong", lambda model, x: (lambda: model(*x) * 1.001, {}))
    bench = Bench("call-tensor", "cpu")
    with pytest.raises(ValueError, match="wrong output"), torch.no_grad():
        bench.add("wrong")
    assert bench.time() == {}
