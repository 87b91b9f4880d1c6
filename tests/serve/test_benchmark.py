"""The benchmark of the server runs, and its checks of the replies pass."""

import pytest

from benchmarks import serving
from tests.llm.families import decoder


@pytest.mark.exhaustive
def test_on_a_tiny_shape():
    sizes = serving.Sizes(clients=4, tokens=100, long_prompt=300, rounds=1)
    found = serving.measure(decoder("qwen2", vocab_size=20_000), "cpu", sizes)
    assert found["many_tokens_per_s"] > 0 and "4 clients" in serving.described(found, sizes)
