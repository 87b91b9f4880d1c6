"""Draws docs/latency.svg from the tables of models in docs/benchmarks.md. It needs matplotlib."""

from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# The first heading of each table, and the columns to draw.
PANELS = {
    "H100, float16, ms": ["Fuseline", "best peer", "eager as a graph"],
    "CPU, float32, ms": ["Fuseline", "ONNX Runtime", "eager"],
}
NAMES = {"best peer": "torch.compile as a graph"}
COLOURS = ["#1f6feb", "#8b949e", "#c9d1d9"]


def read_table(text: str, title: str) -> dict[str, dict[str, str]]:
    """Each model's cells, by their headings."""
    lines = takewhile(bool, text[text.index(f"| {title} |") :].splitlines())
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows if "relu" not in row[0]}


def main() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuseline", "font.size": 9})
    text = (DOCS / "benchmarks.md").read_text()
    figure, panels = plt.subplots(1, len(PANELS), figsize=(10, 3.6), layout="constrained")
    for panel, (title, columns) in zip(panels, PANELS.items(), strict=True):
        table = read_table(text, title)
        for n, (column, colour) in enumerate(zip(columns, COLOURS, strict=True)):
            cells = [row[column].rstrip("†") for row in table.values()]
            places = [at + 0.28 * (n - 1) for at in range(len(cells))]
            name = NAMES.get(column, column)
            bars = panel.barh(places, [*map(float, cells)], 0.26, color=colour, label=name)
            panel.bar_label(bars, cells, padding=2)
        panel.set_yticks(range(len(table)), list(table))
        panel.set(title=title, xticks=[], xmargin=0.12, ylim=(len(table) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.4, 0))
    figure.savefig(DOCS / "latency.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
