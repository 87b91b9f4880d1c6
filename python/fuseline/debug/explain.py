"""A program as one HTML page. Whatever comes from the model or the file is escaped."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from string import Template

from fuseline.debug.profile import Dispatch, Profile
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.format.steps import json_bodies, json_refs
from fuseline.runtime.loading import Loaded
from fuseline.runtime.report import Report, operator_names

_RUNNERS = {"gemm": "cuBLASLt", "conv": "cuDNN", "host": "PyTorch"}
_BODIES = {"if": ("then", "otherwise"), "while": ("test", "body"), "repeat": ("body",)}


@dataclass
class _Life:
    offset: int
    size: int
    first: int
    last: int
    readers: list[int] = field(default_factory=list)


def _lives(steps: list[Json], sizes: dict[str, int]) -> list[_Life]:
    """A buffer lives from the step that fills it to the last that reads it."""
    lives: list[_Life] = []
    latest: dict[int, _Life] = {}  # by where it ends, which a view from its middle shares
    for n, step in enumerate(steps):
        for ref in sorted(json_refs(step), key=lambda ref: ref["access"] == "w"):
            if ref["space"] == "arena" and ref["bytes"]:
                offset = evaluate(ref["offset"], sizes)
                end = offset + ref["bytes"]
                if ref["access"] == "w" or end not in latest:
                    lives.append(_Life(offset, ref["bytes"], n, n))
                    latest[end] = lives[-1]
                latest[end].last = n
                latest[end].readers += [n] * (n != latest[end].first)
    return lives


def _arena(method: Json, lives: list[_Life]) -> str:
    steps, total = method["steps"], method["arena_bytes"]
    if not total:
        return "<p>It needs none.</p>"

    def box(x: _Life) -> str:
        place = f'x="{x.first}" y="{total - x.offset - x.size}" height="{x.size}"'
        look = f'width="{x.last - x.first + 1}" fill="hsl({x.first * 47 % 360} 45% 62%)"'
        title = f"{x.size:,} bytes from {steps[x.first]['label']}, steps {x.first} to {x.last}"
        shape = f"<rect {place} {look}><title>{escape(title)}</title></rect>"
        return f'<a href="#step{x.first}">{shape}</a>'

    boxes = map(box, lives)
    picture = f'<svg viewBox="0 0 {len(steps)} {total}" preserveAspectRatio="none" role="img">'
    caption = f"<p>Steps run left to right, and its {total:,} bytes from bottom to top.</p>"
    return f"{picture}{''.join(boxes)}</svg>{caption}"


def _row(
    n: int | str, step: Json, timed: Dispatch | None, longest: float, readers: list[str]
) -> str:
    notes = step.get("notes", {})
    cells = [
        f'<span class="n">{n}</span>',
        f"<b>{escape(step['label'])}</b>",
        f"<span>{escape(step['module'])}</span>",
    ]
    facts = [f"<li>{escape(name)}</li>" for name in notes.get("fused", [])]
    lines = [f"<ul>{''.join(facts)}</ul>"]
    if why := notes.get("apart"):
        lines.append(f"<p>It ends here because {escape(why)}.</p>")
    if readers:
        lines.append(f"<p>It is read by {', '.join(readers)}.</p>")
    if "guard" in step:
        lines.append("<p>It runs for some sizes only.</p>")
    if timed:
        width = 100 * timed.seconds / longest
        cells.append(
            f'<span class="time" style="--share:{width:.0f}%">{timed.seconds * 1e6:.1f} µs</span>'
        )
        distance = f", {timed.seconds / timed.floor:.1f} × its floor" if timed.floor else ""
        lines.append(f"<p>{timed.bytes:,} bytes and {timed.flops:,} operations{distance}.</p>")
    if step["kind"] == "kernel":
        lines.append(f'<pre data-kernel="{int(step["kernel"])}"></pre>')
    elif bodies := json_bodies(step):
        for part, body in zip(_BODIES[step["kind"]], bodies, strict=True):
            rows = (_row(f"{n}.{part}.{k}", x, None, longest, []) for k, x in enumerate(body))
            lines.append(f"<p>{part}:</p>{''.join(rows)}")
    else:
        lines.append(f"<p>{_RUNNERS[step['kind']]} runs it.</p>")
    head = (
        f'<details id="step{n}" class="{escape(step["kind"])}"><summary>{"".join(cells)}</summary>'
    )
    return f"{head}{''.join(lines)}</details>"


def _sources(loaded: Loaded) -> Iterator[str]:
    """Each kernel's own text, once however many steps share it."""
    variant = loaded.variant
    texts = [
        bytes(loaded.native.blob(x["source"])).decode(errors="replace") for x in variant["modules"]
    ]
    for n, kernel in enumerate(variant["kernels"]):
        text, entry = texts[kernel["module"]], kernel["entry"]
        start = text.rfind("\n", 0, max(text.find(entry), 0)) + 1
        end = re.compile(r"\n}\n").search(text, max(text.rfind(entry), 0))
        own = text[start : end.end() if end else None]
        yield f'<template id="kernel{n}">{escape(own)}</template>'


def page(loaded: Loaded, method: Json, profile: Profile | None) -> str:
    steps, sizes = method["steps"], {x["name"]: x["max"] for x in method["symbols"]}
    timed = {x.step: x for x in profile.dispatches} if profile else {}
    longest = max((x.seconds for x in timed.values()), default=0) or 1
    lives, readers = _lives(steps, sizes), defaultdict[int, list[str]](list)
    for life in lives:
        names = ((n, escape(steps[n]["label"])) for n in life.readers)
        readers[life.first] += (f'<a href="#step{n}">{n} {name}</a>' for n, name in names)
    hosted = {
        n: " ".join([*operator_names([x]), x["module"], x["source"]])
        for n, x in enumerate(steps)
        if x["kind"] == "host"
    }
    fallbacks = (f'<li><a href="#step{n}">{escape(x)}</a></li>' for n, x in hosted.items())
    template = Template(files(__package__).joinpath("explain.html").read_text(encoding="utf-8"))
    return template.substitute(
        report=escape(str(Report.of(loaded, [method]))),
        fallbacks=f"<ul>{''.join(fallbacks)}</ul>" if hosted else "<p>None.</p>",
        arena=_arena(method, lives),
        profile=f"<pre>{escape(str(profile))}</pre>"
        if profile
        else "<p>Call <code>program.profile(*args)</code> first.</p>",
        rows="\n".join(_row(n, x, timed.get(n), longest, readers[n]) for n, x in enumerate(steps)),
        sources="\n".join(_sources(loaded)),
    )
