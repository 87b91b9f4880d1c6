import pytest

from fuseline.native.device import metal_build
from tests.metal.runtime import fake


@pytest.fixture(autouse=True)
def no_stray_violations():
    yield
    if metal_build() == "emulated":
        assert fake.violations() == ""
