"""`python -m benchmarks.report [results.json]` writes the docs' tables and plot."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
# Matmuls this large take most of an op's time, so their rate is worth comparing with the peak.
MIN_MATMUL_BOUND_FLOPS = 5e9


def format_op_tables(rows):
    """Return Markdown for each op, and each case's speed-up over its fastest peer."""
    peaks = {row["dtype"]: row["flop"] / row["seconds"] for row in rows if row["op"] == "matmul"}
    cases = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["op"].split(",")[0] in WORKLOADS:
            cases[row["op"]][tuple(row["size"]), row["dtype"]][row["implementation"]] = row
    lines = [
        f"Matmul peak: {', '.join(f'{v / 1e9:,.0f} GFLOP/s in {k}' for k, v in peaks.items())}."
    ]
    speedups = []
    for op, sizes in cases.items():
        names = list(dict.fromkeys(name for case in sizes.values() for name in case))
        lines += [
            "",
            f"## `{op}`",
            "",
            *format_header("Size", "dtype", *names, "Speed-up", "Of peak"),
        ]
        for (size, dtype), case in sizes.items():
            own_row, size_label = case["fastowl"], " x ".join(f"{n:,}" for n in size)
            peers = [
                row["seconds"] for row in case.values() if row is not own_row and "seconds" in row
            ]
            speedup = min(peers) / own_row["seconds"] if peers else None
            peak_fraction = own_row["flop"] / own_row["seconds"] / peaks[dtype]
            cells = [format_measurement(case.get(name, {})) for name in names]
            ratio = f"**{speedup:.2f}**" if speedup else ""
            lines.append(
                format_row(
                    size_label,
                    dtype,
                    *cells,
                    ratio,
                    f"{peak_fraction:.0%}" * (own_row["flop"] > MIN_MATMUL_BOUND_FLOPS),
                )
            )
            if speedup:
                speedups.append((f"{op}  {size_label}", dtype, speedup))
    return lines, speedups


def format_memory_note(rows):
    lines = []
    for row in rows:
        if row["op"] == "info_nce memory":
            lines += [
                "",
                f"`info_nce` on {row['size'][0]:,} rows of {row['size'][1]} in {row['dtype']} adds "
                f"{row['peak_mib']:.0f} MiB.",
            ]
    return lines


def format_embedding_table(rows):
    cases = defaultdict(dict)
    for row in rows:
        if row["op"] == "embed":
            cases[row["dtype"]][row["implementation"]] = row
    lines = ["", "## Image files to embeddings", ""]
    lines += format_header(
        "Backbone", "Implementation", "Images per second", "Speed-up", "Minimum cosine to float32"
    )
    for backbone, case in cases.items():
        best = min((row for row in case.values() if "peer" in row), key=lambda row: row["seconds"])
        for name, row in case.items():
            rate, speedup = row["size"][0] / row["seconds"], best["seconds"] / row["seconds"]
            name += f": {row['peer']}" if "peer" in row else ""
            cosine = f"{row['min_cosine']:.5f}" if "min_cosine" in row else ""
            lines.append(format_row(f"`{backbone}`", name, f"{rate:.1f}", f"{speedup:.2f}", cosine))
    return lines if cases else []


def format_step_table(rows):
    steps = [row for row in rows if not row["dtype"]]
    lines = [
        "",
        "## Learners",
        "",
        *format_header("Step", "Images", "Epochs", "Implementation", "Seconds"),
    ]
    for row in steps:
        images, epochs = f"{row['size'][0]:,}", "".join(map(str, row["size"][1:]))
        lines.append(
            format_row(row["op"], images, epochs, row["implementation"], f"{row['seconds']:.3g}")
        )
    return lines if steps else []


def format_measurement(row):
    if "seconds" not in row:
        return row.get("failure", "")
    milliseconds = row["seconds"] * 1000
    digit_count = 3 if milliseconds < 0.2 else 2 if milliseconds < 10 else 0
    return f"{milliseconds:,.{digit_count}f} ms, {row['peak_mib']:,.0f} MiB"


def format_row(*cells):
    return f"| {' | '.join(cells)} |"


def format_header(*cells):
    return [format_row(*cells), format_row(*["---"] * len(cells))]


def plot_speedups(speedups, device, file):
    labels = list(dict.fromkeys(label for label, _, _ in speedups))
    figure = Figure(figsize=(8, 0.24 * len(labels) + 1.2), layout="constrained")
    axes = figure.subplots()
    for dtype, marker in (("float32", "o"), ("bfloat16", "D")):
        points = [
            (x, labels.index(label)) for label, row_dtype, x in speedups if row_dtype == dtype
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=dtype, zorder=3)
    ticks = [0.5, 1, 2, 4, 8]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(title=f"Speed over the fastest peer, {device}", ylim=(len(labels) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main(file):
    results = json.loads(file.read_text())
    machine, name = results["machine"], f"speed-{file.stem}"
    tables, speedups = format_op_tables(results["rows"])
    plot_speedups(speedups, machine["device"], ROOT / "docs" / f"{name}.png")
    versions = ", ".join(f"{package} {number}" for package, number in machine["versions"].items())
    lines = [
        f"# Measured speed: {machine['device']}",
        "",
        f"Made by `python -m benchmarks.report` from `benchmarks/results/{file.name}`; "
        "[speed.md](speed.md) gives the method.",
        f"{machine['threads']} threads, {machine['memory_gib']} GiB, {results['date']}.",
        f"{versions}.",
        "",
        f"![Speed-up of each op and size]({name}.png)",
        "",
        *tables,
        *format_memory_note(results["rows"]),
        *format_embedding_table(results["rows"]),
        *format_step_table(results["rows"]),
    ]
    (ROOT / "docs" / f"{name}.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "benchmarks/results/cpu.json")
