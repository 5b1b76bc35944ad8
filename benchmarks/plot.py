"""Pictures of the headline figures, and of where a decoder layer's time goes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from figures import TIMELINE, Figure, spelled
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

BENCHMARKS = {"kimi_k3_batch1", "deepseek", "experts"}  # that it shows
COLOURS = {"flydsl": "#0b6bcb", "Triton": "#e08a1e", "Reading the weights": "#9aa0a6"}
_EARLY = "#c5dcf5"
Values = dict[tuple[str, str, str], float]


def _handoff(axes: Axes, values: Values) -> None:
    bars = {name: values[key] for name in COLOURS if (key := ("One token", "Handoff", name)) in values}
    drawn = axes.barh([name.replace(" the", "\nthe") for name in bars], bars.values(), color=[*map(COLOURS.get, bars)])
    axes.bar_label(drawn, [*map(spelled, bars.values())], padding=3)
    axes.set(title="Kimi-K3, one token: logits to output", xlabel="µs", xmargin=0.15)
    axes.invert_yaxis()


def _experts(axes: Axes, values: Values, model: str) -> None:
    for name, colour in COLOURS.items():
        keys = [key for key in values if key[0].startswith(model) and key[1] == name]
        style = "--" if name.startswith("Reading") else "o-"
        tokens = [int(key[2].replace(",", "")) for key in keys]
        axes.plot(tokens, [values[key] for key in keys], style, color=colour, label=name, markersize=4)
    axes.set(title=f"{model} experts", xlabel="tokens", ylabel="µs")
    if any(key[0].startswith(model) for key in values):
        axes.set(xscale="log", yscale="log")
    axes.legend(frameon=False)


def _against_triton(axes: Axes, values: Values) -> None:
    ratios = {}
    for name in ("Insert", "C4", "C128", "SWA"):
        times = {key[2]: time for key, time in values.items() if key[:2] == ("DeepSeek-V4", f"{name}, 1 token")}
        if theirs := [time for column, time in times.items() if column.startswith("Triton")]:
            ratios[name] = min(theirs) / times["flydsl"]
    drawn = axes.barh([*ratios], [*ratios.values()], color=COLOURS["flydsl"])
    axes.bar_label(drawn, fmt="%.2f×", padding=3)
    axes.axvline(1, color=COLOURS["Triton"])
    axes.set(title="DeepSeek-V4, one token", xlabel="times as fast as the faster Triton version", xmargin=0.2)
    axes.invert_yaxis()


def _timeline(axes: Axes, values: Values, table: str) -> None:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    rows = [row for heading, row, column in values if heading == table and column == "Ends"]
    starts = [max(values[table, row, "Starts"], 0) for row in rows]
    ends = [values[table, row, "Ends"] for row in rows]
    turns = [0, *itertools.accumulate(ends[:-1], max)]
    waits = [max(turn - start, 0) for start, turn in zip(starts, turns)]
    charges = [max(end - turn, 0) for end, turn in zip(ends, turns)]
    axes.barh(rows, waits, left=starts, color=_EARLY, label="early loads")
    drawn = axes.barh(rows, charges, left=turns, color=COLOURS["flydsl"], label="its turn")
    axes.bar_label(drawn, fmt="%.1f", padding=2)
    axes.set(title=f"{table}: {spelled(max(ends))} µs", xlabel="µs", xmargin=0.1)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="upper right")


@contextlib.contextmanager
def _picture(path: Path, machine: str, height: float) -> Iterator[Canvas]:
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "axes.titlesize": 10}):
        canvas = Canvas((9, height), layout="constrained")
        yield canvas
        for axes in canvas.axes:
            axes.spines[["top", "right"]].set_visible(False)
        canvas.suptitle(machine, fontsize=9)
        canvas.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def draw(figures: Sequence[Figure], machine: str, path: Path) -> None:
    values = {figure[:3]: figure.value for figure in figures}
    with _picture(path, machine, 5.4) as canvas:
        first, second, third, fourth = canvas.subplots(2, 2).flat
        _handoff(first, values)
        _against_triton(second, values)
        _experts(third, values, "Kimi-K3 MXFP4")
        _experts(fourth, values, "MiniMax-M2.5 FP8")


def draw_layers(figures: Sequence[Figure], machine: str, path: Path) -> None:
    values = {figure[:3]: figure.value for figure in figures}
    with _picture(path, machine, 4.2) as canvas:
        for axes, kind in zip(canvas.subplots(1, 2), ("KDA", "MLA")):
            _timeline(axes, values, f"{TIMELINE}{kind}")
