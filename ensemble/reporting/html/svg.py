"""Draw charts as inline SVG. Colors come from the style sheet, so they follow the light, dark and print themes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from ensemble.reporting.encoding import escape_line

WIDTH, HEIGHT = 420, 260
LEFT, RIGHT, TOP, BOTTOM = 66, 26, 28, 42
SHADE_COUNT = 8
MAX_TOOLTIPS = 400
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    title: str = ""
    is_logarithmic: bool = False

    def normalize(self, value: float) -> float:
        """Map `value` from [low, high] to [0, 1]."""
        if self.is_logarithmic:
            return math.log(max(value, self.low / 10) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def build_linear_axis(
    values: Sequence[float], title: str = "", *, percent: bool = False, min_step: float = 1e-4
) -> Axis:
    """Return an axis with round ticks that spans `values`, which must be non-negative."""
    low, high = min(values), max(values)
    raw_step = max((high - low) / 5, min_step)
    power = 10 ** math.floor(math.log10(raw_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step * 0.999)
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
    if first == last:
        first, last = (first - 1, last) if first > 0 else (first, last + 1)
    decimals = max(0, -math.floor(math.log10(step) + 1e-6) - 2 * percent)
    format_spec = f",.{decimals}{'%' if percent else 'f'}"
    ticks = [(index * step, format(index * step, format_spec)) for index in range(first, last + 1)]
    return Axis(first * step, last * step, ticks, title)


def build_log_axis(values: Iterable[float], title: str = "") -> Axis:
    """Return an axis for losses, clamped at 0.0001 so that one memorized batch does not dominate the range."""
    clamped = [max(value, 1e-4) for value in values]
    low, high = min(clamped) / 1.15, max(clamped) * 1.15
    if high / low < 8:
        return build_linear_axis(clamped, title)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, 1 + (high / low > 1e8))
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high / low < 300 else (1,))]
    return Axis(low, high, [(tick, f"{tick:g}") for tick in ticks if low <= tick <= high], title, is_logarithmic=True)


def build_element(name: str, content: str | Iterable[str] = "", **attributes: float | str) -> Markup:
    """Return an SVG element. `attributes` and `content` are escaped unless they are `Markup`."""
    markup = Markup()
    for key, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else value
        markup += Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), text)
    children = content if isinstance(content, str) else Markup().join(content)
    return Markup("<{0}{1}>{2}</{0}>").format(name, markup, children)


@dataclass(frozen=True)
class Plot:
    """Converts data points to SVG marks. Each `style` parameter is a CSS class."""

    x: Axis
    y: Axis
    height: int = HEIGHT
    left: int = LEFT

    def to_pixels(self, point: Point) -> Point:
        x = self.left + self.x.normalize(point[0]) * (WIDTH - self.left - RIGHT)
        return x, self.height - BOTTOM - self.y.normalize(point[1]) * (self.height - BOTTOM - TOP)

    def draw_line(self, points: Iterable[Point], style: str, tooltip: str = "") -> Markup:
        coordinates = [f"{x:.1f},{y:.1f}" for x, y in map(self.to_pixels, points)]
        if len(coordinates) == 1:
            # With round line caps, a zero-length line renders as a dot.
            coordinates, style = coordinates * 2, f"{style} point"
        return build_element("polyline", _build_tooltip(tooltip), points=" ".join(coordinates), class_=f"line {style}")

    def draw_band(self, xs: Sequence[float], ranges: Sequence[tuple[float, float]]) -> Markup:
        lows, highs = zip(*ranges, strict=True)
        return self.draw_line(zip([*xs, *xs[::-1]], [*lows, *highs[::-1]], strict=True), "band")

    def draw_dot(self, point: Point, style: str, tooltip: str, radius: float = 3.5) -> Markup:
        x, y = self.to_pixels(point)
        return build_element("circle", _build_tooltip(tooltip), cx=x, cy=y, r=radius, class_=f"dot {style}")

    def render(self, description: str, marks: Iterable[Markup]) -> Markup:
        """Return the chart as SVG. `marks` are clipped just outside the axes."""
        bottom = self.height - BOTTOM
        parts = []
        for value, text in self.y.ticks:
            _, y = self.to_pixels((self.x.low, value))
            parts.append(build_element("line", x1=self.left, x2=WIDTH - RIGHT, y1=y, y2=y, class_="grid"))
            parts.append(build_element("text", text, x=self.left - 8, y=y + 4, text_anchor="end"))
        for value, text in self.x.ticks:
            x, _ = self.to_pixels((value, self.y.low))
            parts.append(build_element("line", x1=x, x2=x, y1=TOP, y2=bottom, class_="grid"))
            parts.append(build_element("text", text, x=x, y=bottom + 18, text_anchor="middle"))
        center = (self.left + WIDTH - RIGHT) / 2
        parts.append(build_element("text", self.x.title, x=center, y=bottom + 36, text_anchor="middle"))
        parts.append(build_element("text", self.y.title, x=self.left, y=13, text_anchor="middle"))
        parts.append(build_element("svg", marks, height=bottom + 7, width=WIDTH))
        return _build_svg(description, parts, WIDTH, self.height)


def draw_heatmap(
    values: np.ndarray,
    names: Sequence[str],
    titles: tuple[str, str],
    format_value: Callable[[float], str],
    format_tooltip: Callable[[int, int], str],
    description: str,
    min_value: float = 0,
) -> Markup:
    """Draw a square matrix, shaded from `min_value` up, with a gray diagonal. `titles` name the row and column axes."""
    count = len(names)
    is_small = count <= 12
    cell_size = min(50.0, 350 / count) if is_small else max(9.5, 560 / count)
    font_size = 12.0 if is_small else min(11.0, cell_size - 1)
    labels = [_truncate_middle(escape_line(name), 16) for name in names]
    # Letters of East Asian scripts are about twice as wide.
    label_width = max(sum(0.6 if letter < "\u1100" else 1.05 for letter in label) for label in labels) * font_size
    left, top = 30 + label_width, 30 + (font_size if label_width < cell_size else label_width)
    parts = [
        build_element("rect", x=left, y=top, width=cell_size * count, height=cell_size * count, class_="frame"),
        _draw_vertical_text(titles[0], 12, top + cell_size * count / 2, "middle"),
        build_element("text", titles[1], x=left + cell_size * count / 2, y=13, text_anchor="middle"),
    ]
    headings = []
    for index, label in enumerate(labels):
        x, y = left + (index + 0.5) * cell_size, top + (index + 0.5) * cell_size
        headings.append(build_element("text", label, x=left - 6, y=y + font_size / 3, text_anchor="end"))
        horizontal = build_element("text", label, x=x, y=top - 7, text_anchor="middle")
        vertical = _draw_vertical_text(label, x + font_size / 3, top - 6, "start")
        headings.append(horizontal if label_width < cell_size else vertical)
    parts.append(build_element("g", headings, font_size=font_size, class_="names"))
    cells = _draw_cells(values, min_value, cell_size, format_value if is_small else None, format_tooltip)
    parts.append(build_element("g", cells, transform=f"translate({left:.1f} {top:.1f})"))
    width = math.ceil(left + cell_size * count + 4)
    # A large table scrolls on a phone, since shrinking it would make the names unreadable.
    min_width = 0 if is_small else round(width * 0.85)
    style = f"max-width:{round(width * 1.15)}px;min-width:{min_width}px"
    return _build_svg(description, parts, width, math.ceil(top + cell_size * count + 4), style=style)


def _draw_cells(
    values: np.ndarray,
    min_value: float,
    cell_size: float,
    format_value: Callable[[float], str] | None,
    format_tooltip: Callable[[int, int], str],
) -> list[Markup]:
    diagonal = np.eye(len(values), dtype=bool)
    span = values[~diagonal].max(initial=min_value) - min_value
    shades = 1 + np.rint((values - min_value) / (span or 1) * (SHADE_COUNT - 1)).astype(int)
    shades = np.where(values > 0, np.where(diagonal, 0, shades), -1)
    # One path per shade, in cell units: one element per cell would take megabytes for 100 classes.
    paths = [
        build_element("path", d="".join(f"M{x} {y}h1v1h-1z" for y, x in cells.tolist()), class_=f"shade{shade}")
        for shade in range(SHADE_COUNT + 1)
        if len(cells := np.argwhere(shades == shade))
    ]
    parts = [build_element("g", paths, transform=f"scale({cell_size:.4f})")]
    largest = np.argsort(-values, axis=None, kind="stable")[: min(MAX_TOOLTIPS, np.count_nonzero(values))]
    for row, column in (divmod(cell, len(values)) for cell in largest.tolist()):
        x, y = column * cell_size, row * cell_size
        if format_value:
            text, text_x, text_y = format_value(values[row, column]), x + cell_size / 2, y + cell_size / 2 + 4
            font_size = min(12.0, cell_size / (0.66 * len(text)))
            style = "cell strong" if shades[row, column] > 5 else "cell"
            parts.append(build_element("text", text, x=text_x, y=text_y, font_size=font_size, class_=style))
        tooltip = _build_tooltip(format_tooltip(row, column))
        parts.append(build_element("rect", tooltip, x=x, y=y, width=cell_size, height=cell_size, class_="hover"))
    return parts


def _build_svg(description: str, parts: list[Markup], width: int, height: int, **attributes: str) -> Markup:
    box = f"0 0 {width} {height}"
    return build_element("svg", parts, viewBox=box, role="img", aria_label=description, class_="chart", **attributes)


def _draw_vertical_text(text: str, x: float, y: float, anchor: str) -> Markup:
    return build_element("text", text, transform=f"translate({x:.1f} {y:.1f}) rotate(-90)", text_anchor=anchor)


def _build_tooltip(text: str) -> Markup:
    return build_element("title", _truncate_middle(escape_line(text), 160)) if text else Markup()


def _truncate_middle(text: str, limit: int) -> str:
    """Truncate to `limit` characters in the middle, because similar names tend to differ at their ends."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
