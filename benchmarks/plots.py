"""The plots of docs/performance.md, from the figures in results.json."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"coldrow": "#0b6bcb", "TorchRec": "#8a8f98"}
_LABELS = {"coldrow": "coldrow, from SSD", "TorchRec": "TorchRec, all in DRAM"}


def draw(results: dict[str, Any], folder: Path) -> None:
    figures = {}
    if workloads := {name: result for name, result in results.items() if "TorchRec" in result.get("saturated", {})}:
        figures["headline"] = _headline(workloads)
    if kinds := results.get("catalog", {}).get("candidates"):
        figures["catalog"] = _against_peers(
            {f"{kind}, within p99": result["within p99"] for kind, result in kinds.items()}
        )
    if sequence := results.get("sequence"):
        figures["sequence"] = _against_peers({kind: sequence[kind] for kind in ("within p99", "saturated")})
    if curves := results.get("curves"):
        figures["cache"] = _curve(curves["by cache %"], "Cache, % of the SSD tables", curves["rate for latency"])
        figures["skew"] = _curve(curves["by Zipf exponent"], "Zipf exponent (0 is uniform)", curves["rate for latency"])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "coldrow"}):
        for name, figure in figures.items():
            for axes in figure.axes:
                axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})


def _headline(workloads: dict[str, Any]) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    for axes, (name, result) in zip(
        figure.subplots(1, len(workloads), squeeze=False)[0], workloads.items(), strict=True
    ):
        kind = (
            "within p99" if "coldrow / TorchRec" in result["within p99"] and result["within p99"]["coldrow"][0] else ""
        )
        speeds = result[kind or "saturated"]
        for place, (server, colour) in enumerate(_COLOURS.items()):
            axes.bar(place, speeds[server][0], yerr=_whiskers([speeds[server]]), color=colour, label=_LABELS[server])
        axes.set_xticks([])
        axes.set_xlabel(
            f"{name}: {speeds['coldrow / TorchRec'][0]:.2f}×\n{'p99 within 60 ms' if kind else 'saturated'}"
        )
    figure.axes[0].set_ylabel("Requests a second")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _against_peers(panels: dict[str, dict[str, Any]]) -> Figure:
    """Each panel has the rates of coldrow and of its peers. A peer's bar shows coldrow's ratio to it."""
    figure = Figure((8, 3), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    for axes, (title, speeds) in zip(all_axes, panels.items(), strict=True):
        servers = [name for name in speeds if " / " not in name]
        for place, (server, colour) in enumerate(zip(servers, [*_COLOURS.values(), "#c4c8cf"], strict=False)):
            label = _LABELS.get(server, server)
            bar = axes.bar(place, speeds[server][0], yerr=_whiskers([speeds[server]]), color=colour, label=label)
            if ratio := speeds.get(f"coldrow / {server}"):
                axes.bar_label(bar, [f"coldrow: {ratio[0]:.2f}×"], fontsize=7)
        axes.set(xticks=[], xlabel=title)
    all_axes[0].set_ylabel("Requests a second")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _curve(points: dict[str, Any], title: str, rate: float) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    speed, latency = figure.subplots(1, 2)
    for server, colour in _COLOURS.items():
        ranges = [point["saturated"][server] for point in points.values()]
        medians = [median for median, _, _ in ranges]
        speed.errorbar(list(points), medians, _whiskers(ranges), color=colour, marker="o", label=_LABELS[server])
        for quantile, line in (("p50", "-"), ("p99", "--")):
            values = [point[server][f"{quantile} ms"] for point in points.values()]
            latency.plot(list(points), values, line, color=colour, marker="o")
    speed.set(xlabel=title, ylabel="Requests a second, saturated", ylim=0)
    latency.set(xlabel=title, ylabel=f"p50 and p99 (dashed) at {rate:.0f}/s, ms", ylim=0)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _whiskers(ranges: list[list[float]]) -> np.ndarray:
    median, low, high = np.array(ranges).T
    return np.array([median - low, high - median])
