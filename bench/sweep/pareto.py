"""A sweep's points, their Pareto fronts, and the table and the plot of them."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from twostroke.bench.load.measure import Result
from twostroke.bench.load.report import figure, print_table, share

MIN_FRONT_POINTS = 5
LOG_SPAN = 20  # of an axis's largest value over its smallest, beyond which a linear scale heaps points up
LEGEND_CHARACTERS = 130  # in a line across the page, with 8 for each entry's marker


@dataclass(frozen=True)
class Point:
    """One arm at one concurrency: medians over its rounds."""

    arm: str
    concurrency: int
    throughput: float  # output tokens/s; of a trace, input tokens too
    user_speed: float | None  # 1 / median TPOT, if any answer had two tokens; of a trace, 1 / p90 (latency / tokens)
    latency: float  # median end to end, in seconds
    ttft_ms: float
    acceptance_length: float | None
    synthetic: bool
    gpus: int  # 0 on CPUs
    text: str  # digests of every round's answers
    hit_rates: tuple[float | None, float | None] | None = None  # of a trace: measured and ideal

    @property
    def height(self) -> float:
        """Per GPU where there are any, or a larger topology would always win."""
        return self.throughput / (self.gpus or 1)


@dataclass(frozen=True)
class Axis:
    title: str
    value: Callable[[Point], float | None]
    more_is_better: bool


AXES = (
    Axis("Speed per user (tokens/s, median)", lambda point: point.user_speed, True),
    Axis("End-to-end latency (s, median)", lambda point: point.latency, False),
)


TRACE_AXES = (dataclasses.replace(AXES[0], title="Speed per user (tokens/s end to end, p90)"), AXES[1])


def gather(results: Iterable[Result]) -> list[Point]:
    """Where all results are of traces, the points have InferenceX's score."""
    rounds: dict[tuple[str, int], list[Result]] = {}
    for result in results:
        rounds.setdefault((result["arm"], result["max_concurrency"]), []).append(result)
    traces = all("ideal_cache_hit_rate" in group[0] for group in rounds.values())
    return [
        Point(
            arm=arm,
            concurrency=concurrency,
            throughput=_median(group, "total_token_throughput" if traces else "output_throughput") or 0.0,
            user_speed=_median(group, "p90_e2e_norm_intvty" if traces else "median_intvty"),
            latency=(_median(group, "median_e2el_ms") or 0.0) / 1000,
            ttft_ms=_median(group, "median_ttft_ms") or 0.0,
            acceptance_length=_median(group, "spec_decode_acceptance_length"),
            synthetic=group[0]["acceptance"] == "synthetic",
            gpus=group[0]["num_gpus"],
            text=" ".join(result["text_sha256"] for result in group),
            hit_rates=(_median(group, "cache_hit_rate"), _median(group, "ideal_cache_hit_rate")) if traces else None,
        )
        for (arm, concurrency), group in rounds.items()
    ]


def front(points: Sequence[Point], axis: Axis) -> list[Point]:
    """The points that no other beats on both throughput and `axis`, from the best on `axis` to the worst."""
    sign = -1 if axis.more_is_better else 1
    placed = [point for point in points if axis.value(point) is not None]
    best: list[Point] = []
    for point in sorted(placed, key=lambda point: (sign * (axis.value(point) or 0.0), -point.height)):
        if not best or point.height > best[-1].height:
            best.append(point)
    return best


def fronts(points: Sequence[Point], axis: Axis) -> dict[str, list[Point]]:
    """Real and synthetic acceptance never share a front."""
    groups = {mode: [p for p in points if p.synthetic == (mode == "synthetic")] for mode in ("real", "synthetic")}
    return {mode: front(group, axis) for mode, group in groups.items() if group}


def warnings(points: Sequence[Point]) -> list[str]:
    lines = []
    for axis in AXES:
        for mode, found in fronts(points, axis).items():
            if len(found) >= MIN_FRONT_POINTS:
                continue
            measured = sum(point.synthetic == (mode == "synthetic") for point in points)
            if measured < MIN_FRONT_POINTS:
                cause = f"only {len(found)} points; a curve needs {MIN_FRONT_POINTS}, so add concurrencies"
            else:
                cause = f"only {len(found)} of the {measured} measured points; the others are beaten on both axes"
            lines.append(f"the {mode}-acceptance front against {axis.title.partition(' (')[0].lower()} has {cause}")
    return lines


def print_points(points: Sequence[Point]) -> None:
    """`Text` has one letter for each distinct set of answers at a concurrency."""
    rows = []
    for point in sorted(points, key=lambda point: point.concurrency):
        others = [other for other in points if other.concurrency == point.concurrency]
        best = max(other.height for other in others if other.synthetic == point.synthetic)
        texts = list(dict.fromkeys(other.text for other in others))
        rows.append(
            (
                _name(point),
                str(point.concurrency),
                figure(point.throughput),
                f"{point.height / best:.0%}" if best else "-",
                figure(point.user_speed),
                figure(point.ttft_ms),
                figure(point.latency, 2),
                figure(point.acceptance_length, 2),
                chr(ord("A") + texts.index(point.text)),
                *map(share, point.hit_rates or ()),
            )
        )
    traces = points[0].hit_rates is not None
    speeds = ("In+out tokens/s", "Of best", "Per user p90") if traces else ("Tokens/s", "Of best", "Per user")
    hits = ("Hits", "Ideal") if traces else ()
    print_table(("Arm", "Streams", *speeds, "TTFT ms", "E2E s", "AL", "Text", *hits), rows)


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    page = Figure(figsize=(11, 4.8), dpi=110, layout="constrained")
    page.suptitle(_literal(title))
    panels = page.subplots(1, 2, sharey=True)
    traces = points[0].hit_rates is not None
    for panel, axis in zip(panels, TRACE_AXES if traces else AXES, strict=True):
        handles = {}
        for mode, found in fronts(points, axis).items():
            xs, ys = [axis.value(point) for point in found], [point.height for point in found]
            style = {"color": "0.85", "linewidth": 7} if mode == "real" else {"color": "#f5d6d6", "linewidth": 7}
            (line,) = panel.plot(xs, ys, marker="o", markersize=11, zorder=1, **style)
            handles["Pareto front" + (" (synthetic)" if mode == "synthetic" else "")] = line
        for number, arm in enumerate(dict.fromkeys(point.arm for point in points)):
            own = [point for point in points if point.arm == arm and axis.value(point) is not None]
            own.sort(key=lambda point: point.concurrency)
            if not own:
                continue
            xs, ys = [axis.value(point) for point in own], [point.height for point in own]
            color, dashes = f"C{number % 10}", "--" if own[0].synthetic else "-"
            (line,) = panel.plot(xs, ys, dashes, marker="os^Dv"[number % 5], markersize=5, color=color)
            handles[_literal(_name(own[0]))] = line
            for point, x, y in zip(own, xs, ys, strict=True):
                panel.annotate(point.concurrency, (x, y), (4, 4), textcoords="offset points", fontsize=8, color=color)
        panel.set_xlabel(axis.title)
        panel.margins(0.08)
        placed = [value for point in points if (value := axis.value(point)) is not None]
        if 0 < LOG_SPAN * min(placed, default=0) < max(placed, default=0):
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.xaxis.set_minor_formatter(NullFormatter())
        else:
            panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
    panels[0].set_ylim(0, 1.1 * max(point.height for point in points) or 1)
    counted = "Input and output tokens/s" if traces else "Output tokens/s"
    panels[0].set_ylabel(counted + (" per GPU" if any(point.gpus for point in points) else ""))
    page.legend(
        handles.values(),
        handles.keys(),
        loc="outside lower center",
        ncols=max(1, min(len(handles), LEGEND_CHARACTERS // (8 + max(map(len, handles))))),
        frameon=False,
        title="Numbers are concurrent streams",
        title_fontsize=8,
    )
    page.savefig(path)


def _median(results: Sequence[Result], key: str) -> float | None:
    found = [result[key] for result in results if result.get(key) is not None]
    return float(statistics.median(found)) if found else None


def _name(point: Point) -> str:
    return point.arm + (" (synthetic)" if point.synthetic else "")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics
