"""Fixtures for the tests that `served.on` parametrises."""

import pytest
import torch

pytest.register_assert_rewrite("tests.llm.served")


@pytest.fixture
def served(setup, device):
    """Compiled once a process, and handed to each test with an empty cache."""
    from tests.llm.served import compile_once

    served = compile_once(setup, device)
    served.lm.reset()
    torch.manual_seed(1)  # the same tokens whether or not this test made the model
    return served


@pytest.fixture
def lm(served):
    return served.lm
