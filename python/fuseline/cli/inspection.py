"""`fuseline inspect`: what a file holds. None of its code is loaded."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.format.steps import json_steps
from fuseline.native import _native
from fuseline.runtime.method import Port, ports
from fuseline.runtime.report import operator_names


def _method(method: Json) -> Json:
    def port(found: Port) -> Json:
        shape = [x if isinstance(x, int) else "{}..{}".format(*x) for x in found.shape]
        return {"name": found.name, "dtype": found.dtype, "shape": shape}

    return {
        "name": method["name"],
        "inputs": [*map(port, ports(method, "inputs"))],
        "outputs": [*map(port, ports(method, "outputs"))],
        "steps": dict(Counter(step["kind"] for step in json_steps(method["steps"]))),
        "fallback_ops": operator_names(x for x in method["steps"] if x["kind"] == "host"),
        "arena_bytes": method["arena_bytes"],
    }


def contents(path: str) -> list[Json]:
    """An entry for each target."""
    header = json.loads(_native.read_header(os.fsencode(path)))
    try:
        return [
            {
                "target": variant["target"],
                "arch": variant["arch"],
                "kernels": len(variant["kernels"]),
                "weight_bytes": sum(header["blobs"][x["blob"]]["size"] for x in variant["weights"]),
                "state_bytes": sum(x["bytes"] for x in variant["states"]),
                "generation": variant.get("generation"),
                "methods": [*map(_method, variant["methods"])],
            }
            for variant in header["variants"]
        ]
    except (LookupError, TypeError, ArithmeticError) as error:
        raise FuselineError(f"'{path}' is malformed: {error!r}.") from None


def _plain(text: Any) -> str:
    """A name in a file must not steer the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(text))


def described(variants: list[Json]) -> Iterator[str]:
    for x in variants:
        sizes = f"{x['weight_bytes']:,} bytes of weights, {x['state_bytes']:,} of state"
        yield _plain(f"{x['target']} ({x['arch']}): {x['kernels']} kernels, {sizes}")
        if limits := x["generation"]:
            yield _plain(f"  generates up to {limits.get('max_length')} tokens")
        for method in x["methods"]:
            steps = ", ".join(f"{count} {kind}" for kind, count in method["steps"].items()) or "no"
            yield _plain(
                f"  {method['name']}: {steps} steps, {method['arena_bytes']:,} bytes of arena"
            )
            for way in ("input", "output"):
                for port in method[f"{way}s"]:
                    shape = ", ".join(map(str, port["shape"]))
                    yield _plain(f"    {way:<7}{port['name']}: {port['dtype']}[{shape}]")
            yield from (_plain(f"    needs PyTorch for {name}") for name in method["fallback_ops"])
