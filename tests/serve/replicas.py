"""Two replicas on a local Ray, of which one is killed. `make test-ray` runs it."""

import os
import signal
import socket
import tempfile
from pathlib import Path

import openai
import psutil
import pytest

from tests.harness import run_python
from tests.serve.servers import NAME, Server, wait_until
from tests.serve.test_guards import LONG
from tests.serve.test_protocol import COMPLETIONS, HI

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # Ray's own
BUILD = """
import ray, sys
from fuseline.serve.deployment import application
print(application({"model": sys.argv[1]})._bound_deployment.num_replicas, ray.is_initialized())
"""


@pytest.fixture
def port(monkeypatch):
    """Of the router of a Ray that talks to nothing but loopback."""

    def keep_replicas_on_loopback():
        """Ray has no setting for the address of their gRPC port, which is every one."""
        from ray.serve._private import replica

        assert replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")

    with tempfile.TemporaryDirectory() as home, socket.socket() as probe:
        # Without this file, Ray asks the clouds' metadata addresses, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On any system, this keeps it from finding its address by the route to a public one.
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("FUSELINE_API_KEY", "secret")
        import ray
        from ray import serve

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        probe.bind(("127.0.0.1", 0))
        free = probe.getsockname()[1]
        probe.close()
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # whose kind it would ask a metadata address for
            object_store_memory=100 << 20,
            include_dashboard=False,
            runtime_env={"worker_process_setup_hook": keep_replicas_on_loopback},
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": free})
            yield free
        finally:
            serve.shutdown()
            ray.shutdown()


def replicas():
    return [x for x in psutil.Process().children(recursive=True) if is_replica(x)]


def is_replica(process):
    try:
        return "".join(process.cmdline()).startswith("ray::ServeReplica:")
    except psutil.NoSuchProcess:
        return False


def test_the_service_outlives_a_replica(tiny, port):
    import ray
    from ray import serve

    from fuseline.serve.deployment import application

    # As `serve run` builds it: from a process that has not connected.
    address = ray.get_runtime_context().gcs_address
    assert run_python("-c", BUILD, tiny.file, RAY_ADDRESS=address).split()[-2:] == ["1", "False"]

    serve.run(application({"model": str(tiny.file), "name": NAME, "replicas": "2"}))
    server, due = Server(port, "secret"), tiny.text(HI, 12)
    assert server.chat(HI).choices[0].message.content == due
    assert "".join(x.choices[0].delta.content or "" for x in server.chat(HI, stream=True)) == due
    assert server.http.post(COMPLETIONS, json=LONG).status_code == 401
    with pytest.raises(openai.BadRequestError, match="temperature"):
        server.chat(HI, temperature=9)
    server.http.headers["authorization"] = "Bearer secret"
    starts = set()  # which tell the replicas apart
    wait_until(lambda: starts.add(server.metric("process_start_time_seconds")) or len(starts) == 2)

    killed, survivor = replicas()
    os.kill(killed.pid, signal.SIGKILL)
    wait_until(lambda: not is_replica(killed))

    def is_answered():
        """A request that was on its way to the dead one may fail."""
        try:
            return server.chat(HI).choices[0].message.content == due
        except openai.InternalServerError:
            return False

    wait_until(lambda: all(is_answered() for _ in range(20)))
    wait_until(lambda: server.metric("process_start_time_seconds") not in {0, *starts})
    assert len(replicas()) == 2 and survivor in replicas()
    assert all(is_answered() for _ in range(20))
    ours = psutil.Process().children(recursive=True)
    listening = {y.laddr.ip for x in ours for y in x.net_connections() if y.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
