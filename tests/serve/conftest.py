import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.serve.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tiny):
    from tests.serve.servers import in_thread

    with in_thread(tiny.file) as running:
        yield running
