"""A Ray Serve application: replicas of the server, one for each device, behind Ray's router."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

from fuseline.errors import FuselineError, suggestion
from fuseline.serve.options import Options

try:
    import ray
    from ray import serve
except ImportError:
    raise FuselineError('Replicas need Ray Serve: pip install ".[ray]".') from None

_ONGOING = 10_000  # Ray would queue what is past this. A replica's own queue answers 429 sooner.
_DRAIN_SECONDS = 600


class Replica:
    def __init__(self, options: Options, api_key: str | None) -> None:
        from fuseline.serve.app import make_app
        from fuseline.serve.models import open_service
        from fuseline.serve.server import avoid_stalls

        self._application = make_app(open_service(options), api_key)
        avoid_stalls()

    def __serve_build_asgi_app__(self) -> Any:
        return self._application


def application(args: Mapping[str, Any]) -> Any:
    """For `serve run fuseline.serve.deployment:application model=NAME`, on a running cluster.

    `args` are the options of `fuseline serve` that concern the model, and `replicas`: by default
    one for each GPU of the cluster, or else each node. The API key is FUSELINE_API_KEY's.
    """
    given = _typed(args)
    replicas, options = given.pop("replicas", None), Options(**given)
    gpus, nodes = _cluster()
    on_gpus = options.device == "cuda" or (options.device == "auto" and gpus > 0)
    if options.device.startswith("cuda:"):
        raise FuselineError("Ray gives each replica its GPU. Pass device=cuda.")
    devices = gpus if on_gpus else nodes
    if not (replicas or devices):
        raise FuselineError("The cluster has no GPU yet. Pass replicas, for Ray to wait for them.")
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="fuseline",
        num_replicas=replicas or devices,
        max_replicas_per_node=None if on_gpus or replicas else 1,
        ray_actor_options={"num_gpus": int(on_gpus)},
        max_ongoing_requests=_ONGOING,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(options, os.environ.get("FUSELINE_API_KEY") or None)


def _cluster() -> tuple[int, int]:
    """Its GPUs and its nodes. `serve run` builds an application before it connects."""
    try:
        connection = nullcontext() if ray.is_initialized() else ray.init("auto")
    except ConnectionError:
        raise FuselineError("No Ray cluster runs. Start one with `ray start --head`.") from None
    with connection:
        return int(ray.cluster_resources().get("GPU", 0)), sum(x["Alive"] for x in ray.nodes())


def _typed(args: Mapping[str, Any]) -> dict[str, Any]:
    """Ray's command line gives every value as text."""
    names, typed = ["replicas", *(x.name for x in fields(Options))], dict(args)
    if "model" not in args:
        raise FuselineError("The application needs model=NAME.")
    for name, value in args.items():
        if name not in names:
            raise FuselineError(f"There is no option '{name}'.{suggestion(name, names)}")
        if name == "replicas" or name.startswith("max_"):
            if not str(value).isdecimal():
                raise FuselineError(f"{name} must be a whole number, not {value!r}.")
            typed[name] = int(value)
        if name == "calibrate":
            typed[name] = str(value).lower() not in ("false", "0", "no")
    return typed
