"""The table, JSON file and plot of measured benchmark cases."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarking.cases import Case
from mmveca import report
from mmveca.config_tree import Options
from mmveca.files import archive_files, write_json

TABLE_HEADER = ("px", "model", "ms", "images/s", "time ratio", "peak MB")
# These are plotted only if the run has no other model.
UNPLOTTED_MODELS = ("obvious", "onnx", "head", "head-stock", "light-onnx", "light-int8")


def format_table(cases: Sequence[Case]) -> str:
    """Return a Markdown table, with time ratios to the first measured case of the same size."""
    rows = []
    for case in cases:
        if case.failure:
            rows.append((case.size, case.label, case.failure, "", "", ""))
            continue
        baseline = next(other for other in cases if other.size == case.size and other.seconds)
        milliseconds = f"{1000 * case.median_seconds:,.1f}"
        throughput = f"{case.batch / case.median_seconds:.3g}"
        ratio = f"{case.compute_time_ratio(baseline):.2f}"
        memory = "" if case.peak_mb is None else f"{case.peak_mb:,.0f}"
        rows.append((case.size, case.label, milliseconds, throughput, ratio, memory))
    return report.format_table(TABLE_HEADER, rows)


def save_run(
    cases: Sequence[Case], metadata: Options, output_directory: Path, *, append: bool
) -> None:
    """Write benchmark.json, benchmark.md and benchmark.png.

    Earlier runs are archived, or with `append` kept in the files. Each run has its own table, so
    no ratio compares two runs. The plot shows the runs that have the first run's title.
    """
    json_path = output_directory / "benchmark.json"
    markdown_path = output_directory / "benchmark.md"
    plot_path = output_directory / "benchmark.png"
    runs = []
    if not append:
        _archive_earlier_results([json_path, markdown_path, plot_path])
    elif json_path.exists():
        runs = json.loads(json_path.read_bytes())["runs"]
    runs.append(dict(metadata, rows=[asdict(case) for case in cases]))
    write_json(json_path, dict(format_version=1, runs=runs))

    plot_title = runs[0]["title"]
    sections = []
    plotted_cases = []
    for run in runs:
        run_cases = [Case(**row) for row in run["rows"]]
        sections.append(f"## {run['title']}\n\n    {run['command']}\n\n{format_table(run_cases)}")
        if run["title"] == plot_title:
            plotted_cases += run_cases
    report.write_text(markdown_path, "\n\n".join(sections))
    _save_plot(plotted_cases, plot_title, plot_path)


def _archive_earlier_results(paths: Sequence[Path]) -> None:
    archived_paths = list(archive_files(paths).values())
    if archived_paths:
        print(f"The earlier results are now in {archived_paths[0].parent}")


def _save_plot(cases: Sequence[Case], title: str, path: Path) -> None:
    """Plot the time per megapixel and the peak memory against the image size."""
    cases = [case for case in cases if case.seconds]
    cases = [case for case in cases if case.model not in UNPLOTTED_MODELS] or cases
    curves: dict[str, dict[int, Case]] = {}
    for case in cases:
        curves.setdefault(case.label, {}).setdefault(case.size, case)

    figure = report.create_figure(10.5, 4.2)
    figure.suptitle(title, fontsize=11, parse_math=False)
    time_axes, memory_axes = figure.subplots(1, 2)
    for index, (label, cases_by_size) in enumerate(curves.items()):
        points = [cases_by_size[size] for size in sorted(cases_by_size)]
        is_veca = points[0].cores is not None
        style = dict(color=f"C{index}", marker="o", markersize=4, linewidth=2.8 if is_veca else 1.2)
        times = [case.median_seconds / (case.batch * case.size**2 / 1e6) for case in points]
        time_axes.plot([case.size for case in points], times, label=label, **style)
        points = [case for case in points if case.peak_mb]
        memory_axes.plot([case.size for case in points], [case.peak_mb for case in points], **style)

    x_label = "image side, px"
    report.style_axes(time_axes, "Time: flat is linear in the pixels", x_label, "s per megapixel")
    report.style_axes(memory_axes, "Peak memory beyond weights and input", x_label, "MB")
    if cases:
        time_axes.set_ylim(bottom=0)
        time_axes.legend(frameon=False, fontsize=9)
        if any(case.peak_mb for case in cases):
            memory_axes.set_yscale("log")
        sizes = sorted({case.size for case in cases})
        for axes in (time_axes, memory_axes):
            axes.set_xscale("log", base=2)
            axes.set_xticks(sizes, sizes)
    report.save_figure(figure, path)
