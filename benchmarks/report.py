"""What a part finds, as Markdown tables and as a chart."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from html import escape
from pathlib import Path

from benchmarks import BUILD, ROOT

RESULTS = BUILD / "results"
_FULL_BAR = 5  # a greater ratio is drawn as this one


class Figures(dict):
    """What was not measured is NaN. So is all that is computed from it, which is then left out of the report."""

    def __missing__(self, _key: object) -> float:
        return math.nan


@dataclass(frozen=True)
class Table:
    title: str
    rows: Mapping[str, Mapping[str, float | str]]

    def __str__(self) -> str:
        cells = {name: {column: _text(value) for column, value in row.items()} for name, row in self.rows.items()}
        named = dict.fromkeys(column for row in cells.values() for column in row)
        columns = [column for column in named if any(row.get(column) for row in cells.values())]
        body = [[name, *(row.get(c, "") for c in columns)] for name, row in cells.items() if any(row.values())]
        lines = [[self.title, *columns], ["---"] * (len(columns) + 1), *body]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" if body else ""


@dataclass(frozen=True)
class Target:
    """A figure and its bound. A speed-up has a lower bound, and is drawn in the chart."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def holds(self) -> bool:
        return self.value <= self.at_most if self.at_least is None else self.value >= self.at_least

    def row(self) -> dict[str, float | str]:
        bound = f"at most {self.at_most:g}" if self.at_least is None else f"at least {self.at_least:g}"
        return {"Measured": self.value, "Target": bound, "Holds": "yes" if self.holds else "**no**"}


def publish(part: str, findings: Iterable[Table | Target], complete: bool) -> None:
    """Prints and saves a part's findings. Targets are printed and charted, and stay out of the manual."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    path, text, targets = RESULTS / f"{part}{'' if complete else '-partial'}.md", "", []
    try:
        for finding in findings:
            if isinstance(finding, Table):
                print(finding, end="", flush=True)
                text += str(finding)
            elif not math.isnan(finding.value):
                targets.append(finding)
    finally:  # what was found before a failure is kept
        verdicts = Table(part.capitalize(), {target.name: target.row() for target in targets})
        path.write_text(text)
        speedups = [target for target in targets if target.at_least is not None]
        print(verdicts, *map(_bar, speedups), sep="", flush=True)
        if complete:
            path.with_suffix(".json").write_text(json.dumps([astuple(target) for target in speedups]))
            (RESULTS / "performance.svg").write_text(_chart(sorted(RESULTS.glob("*.json"), reverse=True)))


def paste(parts: Iterable[str]) -> None:
    """Replaces what lies between each part's two comments in the manual."""
    page = ROOT / "docs/performance.md"
    for part in parts:
        marker = f"<!-- {part} -->\n"
        block = (RESULTS / f"{part}.md").read_text()
        before, _, after = page.read_text().split(marker)
        page.write_text(f"{before}{marker}\n{block}{marker}{after}")


def _text(value: float | str) -> str:
    if isinstance(value, str | int):
        return str(value)
    return "" if math.isnan(value) else f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def _bar(target: Target) -> str:
    cells = list(("█" * round(min(target.value, _FULL_BAR) * 8)).ljust(_FULL_BAR * 8))
    cells[round(target.at_least * 8)] = "┃"
    return f"{''.join(cells)} {target.value:5.2f}x  {target.name}\n"


def _chart(files: Sequence[Path]) -> str:
    targets = [Target(*fields) for file in files for fields in json.loads(file.read_text())]
    left, unit, pitch = 400, 64, 20
    shapes = [f'<text x="{left}" y="18">Times as fast. The black mark is the target.</text>']
    for row, target in enumerate(targets):
        top, width = 30 + row * pitch, round(min(target.value, _FULL_BAR) * unit)
        mark, colour = left + round(target.at_least * unit), "#4c8fd6" if target.holds else "#e8913a"
        shapes += [
            f'<text x="{left - 8}" y="{top + 11}" text-anchor="end">{escape(target.name)}</text>',
            f'<rect x="{left}" y="{top}" width="{width}" height="14" fill="{colour}"/>',
            f'<rect x="{mark - 1}" y="{top - 2}" width="2" height="18"/>',
            f'<text x="{max(left + width, mark) + 6}" y="{top + 11}">{target.value:.2f}</text>',
        ]
    size = f'width="{left + _FULL_BAR * unit + 50}" height="{36 + len(targets) * pitch}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
