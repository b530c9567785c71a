"""Render cactus plots, run-time plots and robustness curves as SVG data URLs.

The plots contain no user-supplied text: the HTML templates render their legends.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.hashing import create_seeded_rng
from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.descriptions import format_perturbation
from dualvnn.reporting.colours import OUTCOME_COLOURS, RUN_COLOURS
from dualvnn.reporting.image_encoding import encode_data_url
from dualvnn.reporting.rows import Row
from dualvnn.reporting.statistics import compute_natural_sort_key
from dualvnn.verification.expected_results import Bracket, ExpectedResults, compute_decided_fractions

_AXIS_COLOUR = "#7d8590"  # legible in both the light and the dark colour scheme
_MIN_PLOTTED_SECONDS = 0.01  # a logarithmic axis cannot show 0
_MAX_VECTOR_POINTS = 500  # a scatter plot with more points is rasterised

MAX_CURVES = 60
_CURVE_INTERVAL_COUNT = 200


def render_cactus_plot(runs: dict[str, list[Row]]) -> str:
    """Return an SVG data URL that plots, for each of `runs`, the sorted wall times of its solved instances.

    Results that arrived after the timeout are excluded.
    """
    axes, times = _create_axes(), []
    for rows, colour in zip(runs.values(), cycle(RUN_COLOURS)):
        solved_times = sorted(
            _get_plotted_seconds(row) for row in rows if row.outcome in ("sat", "unsat") and not row.late
        )
        marker = "." if len(solved_times) < 60 else ""
        axes.plot(range(1, len(solved_times) + 1), solved_times, color=colour, linewidth=2, marker=marker)
        times += solved_times
    axes.set(
        xlabel="instances solved", ylabel="seconds", yscale="log", ylim=_compute_time_limits(times), xlim=(0, None)
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _configure_time_axis(axes.yaxis, times)
    return _encode_svg_url(axes)


def render_run_time_plot(rows: list[Row], all_rows: list[Row]) -> str:
    """Return an SVG data URL with a scatter plot of the wall times of `rows`, by perturbation type and outcome.

    `all_rows` determines the axis limits, so that the plots of different runs are comparable.
    """
    perturbation_types = sorted({_get_perturbation_type(row) for row in all_rows}, key=compute_natural_sort_key)
    axes, times = _create_axes(), [_get_plotted_seconds(row) for row in all_rows]
    is_rasterised = len(rows) > _MAX_VECTOR_POINTS
    axes.scatter(
        [_get_plotted_seconds(row) for row in rows],
        [perturbation_types.index(_get_perturbation_type(row)) for row in rows]
        + create_seeded_rng("jitter").uniform(-0.3, 0.3, len(rows)),
        c=[OUTCOME_COLOURS.get(row.outcome, OUTCOME_COLOURS["other"]) for row in rows],
        s=4 if is_rasterised else 26,
        alpha=0.5 if is_rasterised else 0.85,
        linewidths=0,
        rasterized=is_rasterised,
    )
    axes.set(
        xlabel="seconds", xscale="log", xlim=_compute_time_limits(times), ylim=(len(perturbation_types) - 0.4, -0.6)
    )
    axes.set_yticks(range(len(perturbation_types)), perturbation_types)
    _configure_time_axis(axes.xaxis, times)
    return _encode_svg_url(axes)


def render_robustness_plot(
    x_label: str, x_values: Sequence[float], verified_fractions: Sequence[float], falsified_fractions: Sequence[float]
) -> str:
    """Return an SVG data URL that plots the fractions of verified and falsified images against `x_values`."""
    axes = _create_axes()
    for fractions, outcome in ((verified_fractions, "unsat"), (falsified_fractions, "sat")):
        axes.plot(x_values, fractions, color=OUTCOME_COLOURS[outcome], linewidth=2, drawstyle="steps-mid")
    axes.set(xlabel=x_label, ylabel="images", xlim=(0, x_values[-1]), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{fraction:.0%}"))
    return _encode_svg_url(axes)


def _get_perturbation_type(row: Row) -> str:
    return row.perturbation.type if row.perturbation else "instances"


def _get_plotted_seconds(row: Row) -> float:
    return max(row.wall_seconds, _MIN_PLOTTED_SECONDS)


def _compute_time_limits(times: list[float]) -> tuple[float, float]:
    """Return the limits of a logarithmic axis that contains `times`, in seconds."""
    return min(times, default=1) / 1.6, max(times, default=1) * 1.6


def _configure_time_axis(axis: Axis, times: list[float]) -> None:
    """Set decimal tick labels on the logarithmic `axis`, with a tick density that suits the range of `times`."""
    lower, upper = _compute_time_limits(times)
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if upper / lower < 300 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g}"))
    axis.set_minor_formatter(NullFormatter())


def _create_axes() -> Axes:
    axes = Figure(figsize=(5.2, 3.1), layout="constrained").subplots()
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, pad=6, labelcolor=_AXIS_COLOUR)
    axes.grid(color=_AXIS_COLOUR, alpha=0.22, linewidth=0.6)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_color(_AXIS_COLOUR)
    return axes


def _encode_svg_url(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "dualvnn"}):  # a fixed salt makes the SVG element IDs deterministic
        axes.figure.savefig(buffer := io.BytesIO(), format="svg", dpi=150, transparent=True, metadata={"Date": None})
    return encode_data_url("svg+xml", buffer.getvalue())


@dataclass(frozen=True)
class RobustnessCurve:
    """The plot of verified and falsified image fractions for one network and perturbation set."""

    network: str
    description: str  # of the perturbation set at scale 1
    image_count: int
    plot_url: str


def build_robustness_curves(
    expected_results: ExpectedResults, instances: list[BenchmarkInstance]
) -> list[RobustnessCurve]:
    """Return up to `MAX_CURVES` curves from `expected_results`, for the perturbations that occur in `instances`."""
    descriptions = {}
    for manifest in filter(None, (benchmark_instance.manifest for benchmark_instance in instances)):
        (instance,), (network,) = manifest.instances, manifest.networks.values()
        kernel_sum_range = manifest.kernel_boxes[instance.kernel_box].sums
        descriptions[instance.perturbation] = format_perturbation(
            instance.perturbation, kernel_sum_range, raw=network.format.raw
        )
    groups = [
        (network, perturbation, brackets)
        for (network, perturbation), brackets in expected_results.group_brackets().items()
        if perturbation in descriptions
    ]
    return [
        RobustnessCurve(network, descriptions[perturbation], len(brackets), _plot_brackets(perturbation, brackets))
        for network, perturbation, brackets in groups[:MAX_CURVES]
    ]


def _plot_brackets(perturbation: Perturbation, brackets: list[Bracket]) -> str:
    """Return the robustness plot of `brackets`, against the strength, noise radius or scale of `perturbation`."""
    max_scale = 1.1 * max(
        (scale for bracket in brackets for scale in (bracket.proved, bracket.broken) if scale), default=1
    )
    scales = [max_scale * step / _CURVE_INTERVAL_COUNT for step in range(_CURVE_INTERVAL_COUNT + 1)]
    verified_fractions, falsified_fractions = zip(
        *(compute_decided_fractions(brackets, scale) for scale in scales), strict=True
    )
    x_label, axis_factor = "scale", 1.0
    if perturbation.strength and perturbation.box not in (
        "radius",
        "bounds",
    ):  # these two box types may be scaled about their centre
        x_label, axis_factor = "strength", perturbation.strength
    elif perturbation.type == "noise":
        x_label, axis_factor = "noise", perturbation.noise
    return render_robustness_plot(
        x_label, [axis_factor * scale for scale in scales], verified_fractions, falsified_fractions
    )
