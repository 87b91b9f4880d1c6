"""The operators as a whole."""

from pathlib import Path

import pytest

from fuseline.cli.operators import document
from tests.harness import run_python

ROOT = Path(__file__).parents[1]


def test_the_list_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text() == document()


@pytest.mark.parametrize(
    "options",
    [
        "--slice 16 --jobs 1",
        pytest.param("--slice 16 --jobs 1 --device cuda --dtype float16", marks=pytest.mark.cuda),
        pytest.param("--slice 16 --jobs 1 --device cuda --dtype bfloat16", marks=pytest.mark.cuda),
    ],
)
def test_a_slice_of_pytorchs_operator_database(options):
    summary = run_python("-m", "tests.conformance", *options.split(), cwd=ROOT).splitlines()[-1]
    assert int(summary.split()[0]) >= 8 and summary.endswith("0 wrong, 0 crashes")
