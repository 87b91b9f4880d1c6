"""An output's name is its place in the model's result."""

from collections.abc import Iterator, Sequence

from fuseline.format.flat import Json

Path = tuple[object, ...]  # of keys, fields and positions


def names_of(paths: Sequence[Path]) -> list[str]:
    """Such as "logits" or "hidden_states.2". One under no key or field is "output0" and so on."""
    numbered = [f"output{n}" for n in range(len(paths))]
    names = [
        ".".join(map(str, path)) if any(isinstance(x, str) and x for x in path) else number
        for path, number in zip(paths, numbered, strict=True)
    ]
    return names if len(set(names)) == len(names) else numbered


def output_names(call: Json | None, count: int) -> list[str]:
    paths = dict(_paths(call["result"], ())) if call else {}
    return names_of([paths.get(n, ()) for n in range(count)])


def _paths(tree: Json, path: Path) -> Iterator[tuple[int, Path]]:
    match tree:
        case {"tensor": int(n)}:
            yield n, path
        case {"dict": items} | {"fields": items}:
            for key, child in items:
                yield from _paths(child, (*path, key))
        case {"tuple": items} | {"list": items}:
            for n, child in enumerate(items):
                yield from _paths(child, (*path, n))
