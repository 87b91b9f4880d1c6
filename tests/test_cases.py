"""Every case on every target."""

import pytest

from tests.cases import CASES
from tests.harness import check_on_device, check_without_device

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def test_matches_eager(case, device):
    check_on_device(case, device)


def test_builds_without_device(case):
    check_without_device(case)
