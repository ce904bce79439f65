"""Draws throughput against speed for each user, as SVG, from the benchmark's lines of JSON.

It reads standard input, and draws a curve for each model's `sweep` or `steps`.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 76, WIDTH - 24, 40, HEIGHT - 52
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]


class Point(NamedTuple):
    streams: int
    total: float  # tokens a second

    @property
    def each(self) -> float:
        return self.total / self.streams


@dataclass(frozen=True)
class Axis:
    """From zero to a round number that is at least `most`."""

    most: float
    start: int
    end: int

    def ticks(self) -> list[float]:
        power = 10 ** math.floor(math.log10(self.most / 8))
        step = next(power * size for size in (1, 2, 5, 10) if 8 * power * size >= self.most)
        return [step * i for i in range(math.ceil(self.most / step) + 1)]

    def place(self, value: float) -> int:
        return round(self.start + (self.end - self.start) * value / self.ticks()[-1])


def read_curves(lines: Iterable[str]) -> tuple[dict[str, list[Point]], set[str]]:
    """Also returns the cards."""
    curves = defaultdict(list)
    cards = set()
    for line in map(json.loads, lines):
        if line["row"].startswith(("sweep", "steps")) and line.get("figure"):
            name = f"{line['model']}, prompts of {line['prompt_tokens']:,}"
            curves[name].append(Point(line["streams"], line["figure"]))
            cards.update(line["cards"])
    return curves, cards


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" {more}>{escape(words)}</text>'


def draw_axes(across: Axis, up: Axis) -> Iterator[str]:
    middle, end = 'text-anchor="middle"', 'text-anchor="end"'
    for tick in across.ticks():
        yield f'<path d="M{across.place(tick)} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield text(across.place(tick), BOTTOM + 18, f"{tick:,g}", middle)
    for tick in up.ticks():
        yield f'<path d="M{LEFT} {up.place(tick)}H{RIGHT}" stroke="#ddd"/>'
        yield text(LEFT - 6, up.place(tick) + 4, f"{tick:,g}", end)
    yield text((LEFT + RIGHT) / 2, HEIGHT - 12, "tokens a second for each stream", middle)
    turned = f'{middle} transform="rotate(-90)"'
    yield text(-(TOP + BOTTOM) / 2, 18, "tokens a second in all", turned)


def draw_curve(points: list[Point], across: Axis, up: Axis) -> Iterator[str]:
    places = {p.streams: (across.place(p.each), up.place(p.total)) for p in sorted(points)}
    path = " ".join(f"{x},{y}" for x, y in places.values())
    yield f'<polyline points="{path}" fill="none" stroke="currentColor" stroke-width="2"/>'
    for streams, (x, y) in places.items():
        yield f'<circle cx="{x}" cy="{y}" r="3"/>'
        if streams == 2 or streams - 1 not in places:  # Neighbours' labels would overlap.
            yield text(x + 5, y - 5, str(streams), 'font-size="10"')


def draw(curves: dict[str, list[Point]], cards: set[str]) -> Iterator[str]:
    points = [point for curve in curves.values() for point in curve]
    across = Axis(max(point.each for point in points), LEFT, RIGHT)
    up = Axis(max(point.total for point in points), BOTTOM, TOP)
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    where = ", ".join(sorted(cards)) or "a CPU"
    yield text(LEFT, 24, f"Decoding on {where}, by the number of streams")
    yield from draw_axes(across, up)
    for index, (name, curve) in enumerate(curves.items()):
        yield f'<g color="{COLORS[index % len(COLORS)]}" fill="currentColor">'
        yield text(RIGHT - 8, TOP + 18 * (index + 1), name, 'text-anchor="end"')
        yield from draw_curve(curve, across, up)
        yield "</g>"
    yield "</svg>"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        curves, cards = read_curves(sys.stdin)
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"the input is not the benchmark's: {error!r}")
    if not curves:
        sys.exit("the input has no sweep")
    print("\n".join(draw(curves, cards)))


if __name__ == "__main__":
    main()
