"""What `fuseline transcribe` prints."""

from typing import Any


def as_text(result: dict[str, Any]) -> str:
    """A segment that the recording cuts off has no end."""

    def seconds(time: float | None) -> str:
        return f"{'?':>8}" if time is None else f"{time:8.2f}"

    if "segments" not in result:
        return str(result["text"])
    lines = (f"{seconds(x['start'])} {seconds(x['end'])}  {x['text']}" for x in result["segments"])
    return "\n".join(lines)
