"""Read the data back out of a matplotlib figure, in the schema of E2B's `chart`."""

from __future__ import annotations

import math
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: A figure with more points than this has no chart.
MAX_POINTS = 100_000

_UNIT = re.compile(r"\s\(([^()]+)\)|\[([^\[\]]+)\]")


def chart_of(figure: Any) -> dict[str, Any] | None:
    plots = [axes for axes in figure.axes if axes.get_label() != "<colorbar>" and (axes.has_data() or axes.artists)]
    points = sum(len(line.get_xydata()) for axes in plots for line in axes.lines)
    points += sum(len(each.get_offsets()) for axes in plots for each in axes.collections)
    if not plots or points > MAX_POINTS:
        return None
    title = figure._suptitle and figure._suptitle.get_text()  # `get_suptitle` needs matplotlib 3.8.
    if len(plots) > 1:
        return {"type": "superchart", "title": title, "elements": [_chart(axes, None) for axes in plots]}
    return _chart(plots[0], title)


def _chart(axes: Any, figure_title: str | None) -> dict[str, Any]:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or figure_title
    # Guides, such as those of `axhline`, are not placed by the data's coordinates alone.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    found = None
    if axes.name == "rectilinear" and not axes.images:
        found = _pie(axes) or _boxes(axes, lines) or _bars(axes, lines) or _points(axes, lines)
    return {"title": title, **(found or {"type": "unknown", "elements": []})}


def _is_a(artist: object, kind: str) -> bool:
    return any(each.__name__ == kind for each in type(artist).__mro__)


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _name(artist: Any, unnamed: str) -> str:
    label = str(artist.get_label() or "_")
    return unnamed if label.startswith("_") else label


class _Axis:
    """One axis of a plot. It turns matplotlib's coordinates back into dates and categories."""

    def __init__(self, axis: Any) -> None:
        self._axis = axis
        self._converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        self._ticks = [float(tick) for tick in axis.get_majorticklocs()]
        self._labels = [label.get_text() for label in axis.get_majorticklabels()]
        self._is_text = _is_a(self._converter, "StrCategoryConverter")
        self._is_time = "Date" in type(self._converter).__name__ or _is_a(self._converter, "DateConverter")
        self._is_named = self._is_text or _is_a(axis.get_major_locator(), "FixedLocator")

    def value(self, position: float) -> float | str | None:
        if not math.isfinite(position):
            return None
        if _is_a(self._converter, "PeriodConverter"):  # pandas counts a regular series' dates in its own periods.
            frequency = getattr(self._axis, "freq", None) or self._axis.axes.freq
            return str(sys.modules["pandas"].Period(ordinal=int(position), freq=frequency).start_time.isoformat())
        if self._is_time:
            return str(sys.modules["matplotlib.dates"].num2date(position).isoformat())
        return self.label(position) if self._is_text else float(position)

    def label(self, position: float) -> str:
        """Name the bar or box at a position. Each of a group takes the name of the tick that they stand around."""
        if self._is_named and len(self._labels) == len(self._ticks) > 0:
            tick = min(self._ticks, key=lambda each: abs(each - position))
            label = self._labels[self._ticks.index(tick)]
            spacing = min((abs(tick - other) for other in self._ticks if other != tick), default=1)
            if label and abs(tick - position) <= min(spacing, 1) / 2:
                return str(label)
        return str(self.value(position)) if self._is_time else f"{position:.10g}"

    def caption(self, name: str) -> dict[str, Any]:
        label = self._axis.get_label_text()
        units = _UNIT.findall(label)
        return {f"{name}_label": label or None, f"{name}_unit": "".join(units[-1]) if units else None}

    def scale(self, name: str) -> dict[str, Any]:
        scale, ticks = self._axis.get_scale(), self._ticks
        has_words = self._is_named and any(re.search(r"[^\W\d]", label) for label in self._labels)
        if self._is_time:
            scale = "datetime"
        elif self._is_text or (has_words and scale == "linear" and all(tick.is_integer() for tick in ticks)):
            scale = "categorical"
        return {
            f"{name}_scale": scale,
            f"{name}_ticks": [self.value(tick) if self._is_time else _number(tick) for tick in ticks],
            f"{name}_tick_labels": self._labels,
        }


def _points(axes: Any, lines: list[Any]) -> dict[str, Any] | None:
    """Read lines, or scattered points. A plot with both, or with shapes, is of no kind that the schema has."""
    clouds = [each for each in axes.collections if _is_a(each, "PathCollection")]
    caps = [cap for each in axes.containers if _is_a(each, "ErrorbarContainer") for cap in each.lines[1]]
    lines = [line for line in lines if line not in caps]
    if bool(lines) == bool(clouds) or any(patch.get_data_transform() == axes.transData for patch in axes.patches):
        return None
    series = [(_name(line, f"Line {number}"), line.get_xydata()) for number, line in enumerate(lines)]
    series += [(_name(cloud, f"Group {number}"), cloud.get_offsets()) for number, cloud in enumerate(clouds)]
    x, y = _Axis(axes.xaxis), _Axis(axes.yaxis)
    filled = sys.modules["numpy"].ma.filled
    elements = [
        {"label": label, "points": [[x.value(a), y.value(b)] for a, b in filled(points, math.nan).tolist()]}
        for label, points in series
    ]
    described = {**x.caption("x"), **y.caption("y"), **x.scale("x"), **y.scale("y")}
    return {"type": "line" if lines else "scatter", **described, "elements": elements}


def _pie(axes: Any) -> dict[str, Any] | None:
    elements = [
        {
            "label": _name(wedge, ""),
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4),
            "radius": float(wedge.r),
        }
        for wedge in axes.patches
        if _is_a(wedge, "Wedge")
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _oriented(axes: Any, is_upright: bool) -> tuple[_Axis, dict[str, Any]]:
    """Return the axis of the categories, and both captions. In the schema, the categories are always `x`."""
    across, along = map(_Axis, (axes.xaxis, axes.yaxis) if is_upright else (axes.yaxis, axes.xaxis))
    return across, {**across.caption("x"), **along.caption("y")}


def _bars(axes: Any, lines: list[Any]) -> dict[str, Any] | None:
    groups = [each for each in axes.containers if _is_a(each, "BarContainer") and len(each)]
    curves = [line for line in lines if line.get_linestyle() != "None" and not _is_straight(line)]
    if not groups or curves:
        return None
    is_upright = getattr(groups[0], "orientation", None) != "horizontal"
    categories, captions = _oriented(axes, is_upright)
    elements = []
    for number, group in enumerate(groups):
        name = _name(group, _name(group[0], f"Group {number}"))  # A histogram's label is on its first bar.
        for bar in group:
            middle = bar.get_x() + bar.get_width() / 2 if is_upright else bar.get_y() + bar.get_height() / 2
            value = bar.get_height() if is_upright else bar.get_width()
            elements.append({"label": categories.label(middle), "group": name, "value": _number(value)})
    return {"type": "bar", **captions, "elements": elements}


def _is_straight(line: Any) -> bool:
    """Check whether a line is parallel to an axis, as an error bar is."""
    return any(len({each for each in column if math.isfinite(each)}) <= 1 for column in line.get_xydata().T.tolist())


def _boxes(axes: Any, lines: list[Any]) -> dict[str, Any] | None:
    """Read a box plot from its geometry, since matplotlib keeps no other record of one."""
    outlines = [line.get_xydata() for line in lines if len(line.get_xydata()) in (5, 11)]
    outlines = [points for points in outlines if (points[0] == points[-1]).all()]
    outlines += [patch.get_path().vertices[:-1] for patch in axes.patches if _is_a(patch, "PathPatch")]
    for across in (0, 1) if outlines else ():
        middles = [(points[:, across].min() + points[:, across].max()) / 2 for points in outlines]
        boxes = [(middle, _box(lines, middle, across)) for middle in middles]
        if all(box for _, box in boxes):
            categories, captions = _oriented(axes, is_upright=across == 0)
            elements = [{"label": categories.label(middle), **box} for middle, box in boxes]
            return {"type": "box_and_whisker", **captions, "elements": elements}
    return None


def _box(lines: list[Any], middle: float, across: int) -> dict[str, Any]:
    """Read the box that stands at `middle` in the coordinate `across`. The dict is empty if there is none."""
    whiskers, crossbars = [], []
    outliers: list[float] = []
    for line in lines:
        places, values = line.get_xydata()[:, across].tolist(), line.get_xydata()[:, 1 - across].tolist()
        if not math.isclose((min(places) + max(places)) / 2, middle, abs_tol=1e-9):
            continue
        if line.get_linestyle() == "None":
            outliers += values if line.get_marker() != "^" else []  # A triangle marks the mean.
        elif len(places) == 2 and places[0] == places[1]:
            whiskers.append(values)
        elif len(places) == 2 and values[0] == values[1]:
            crossbars.append(values[0])
    if len(whiskers) != 2 or not crossbars:
        return {}
    (first, least), (third, most) = whiskers
    if len(crossbars) > 2:  # Two are the whiskers' caps.
        for cap in (least, most):
            if cap in crossbars:
                crossbars.remove(cap)
    quartiles = {"first_quartile": first, "median": crossbars[0], "third_quartile": third}
    return {"min": least, **quartiles, "max": most, "outliers": outliers}
