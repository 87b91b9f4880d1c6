"""`tune=True`: each kernel's candidates are timed on the device, and the fastest right one wins."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fuseline.compiler.backends.targets import target_for
from fuseline.compiler.extensions import Candidate, Extensions
from fuseline.compiler.ir.graph import Graph, Template, Value
from fuseline.compiler.tuning import cache
from fuseline.compiler.tuning.autotuner import Autotuner
from fuseline.compiler.tuning.subgraph import Subgraph
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.native.device import Device
from fuseline.progress import track


def tune(graphs: Sequence[Graph], extensions: Extensions, device: Device) -> dict[Value, Candidate]:
    """The winner for each kernel that has a choice. Equal kernels are tuned once."""
    target = target_for(device)
    target.find_shared_weights(graphs)
    keys: dict[Value, str] = {}
    problems: dict[str, tuple[Subgraph, list[Candidate]]] = {}
    for graph in graphs:
        users = graph.users()
        for value in (x for x in users if isinstance(x.op, Template)):
            candidates = extensions.candidates(value, target)
            if Candidate() in candidates:
                candidates += (
                    Candidate(str(config), config=config) for config in target.configs(value)
                )
            if candidates[1:]:
                subgraph = Subgraph.of(value, graph, users)
                keys[value] = cache.key_of(subgraph, candidates, device)
                problems.setdefault(keys[value], (subgraph, candidates))

    winners = {key: cache.recall(key, entered) for key, (_, entered) in problems.items()}
    unknown = [key for key, winner in winners.items() if winner is None]
    # Everything is built first, so that no compiler runs while one is timed.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tuners = {
            key: Autotuner(*problems[key], device, pool)
            for key in track(unknown, "Writing candidates")
        }
        for tuner in track([*tuners.values()], "Building candidates"):
            tuner.built.result()
    for key in track(unknown, "Timing candidates"):
        try:
            winners[key] = fastest = tuners.pop(key).winner()
            cache.remember(key, fastest)
        except FuselineError as error:
            message = f"{problems[key][0].kernel.origin} is not tuned: {error}"
            warnings.warn(message, FuselineWarning, stacklevel=1)
    return {value: winner for value, key in keys.items() if (winner := winners[key])}
