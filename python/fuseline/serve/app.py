"""The ASGI application."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from fuseline.errors import FuselineError
from fuseline.serve.errors import ApiError, json_response
from fuseline.serve.guard import Guard
from fuseline.serve.service import Service


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key and all("!" <= x <= "~" for x in api_key)):
        raise FuselineError("The API key must be printable ASCII with no spaces, and not empty.")


def make_app(service: Service, api_key: str | None = None) -> FastAPI:
    check_key(api_key)
    # FastAPI's telemetry would record the messages of exceptions, which may quote a prompt.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Guard, api_key=api_key, metrics=service.metrics)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fuseline",
    }
    for path, endpoint in service.endpoints.items():
        app.add_route(path, endpoint, ["POST"])
    service.metrics.paths = {*service.endpoints, "/v1/models", "/health", "/metrics"}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. This model answers POST {' and '.join(service.endpoints)}."
        return ApiError(message, status=error.status_code).response()

    return app
