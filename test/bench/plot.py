"""The results as a picture: step time against memory, with a panel for each workload."""

import math
import textwrap

from matplotlib.figure import Figure
from peers import PEERS
from results import group
from workloads import WORKLOADS

GIB, COLUMNS = 2**30, 4
# Okabe and Ito's colours, with a shape each, so that they can be told apart in grey too.
OURS = {"color": "#0072b2", "marker": "o"}
COLOURS = ("#000000", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#999999", *["#d55e00"] * 3)
THEIRS = {
    name: {"color": colour, "marker": marker, "linestyle": "none"}
    for name, colour, marker in zip(PEERS, COLOURS, "sv^DPXph<", strict=True)
}


def _list_series(records):
    """Points by label. Runs of memopt with other options, such as a profile, are left out."""
    series = {}
    for record in records:
        is_ours = record["side"] == "memopt"
        is_plain = "error" not in record and not (is_ours and record["options"])
        if is_plain and record.get("seconds") and record.get("bytes"):
            point = (record["bytes"] / GIB, 1000 * record["seconds"])
            series.setdefault("memopt" if is_ours else record["variant"], []).append(point)
    return series


def _draw_panel(axes, title, series):
    for label, points in series.items():
        style = THEIRS.get(label, OURS)
        axes.plot(*zip(*sorted(points), strict=True), label=label, alpha=0.85, **style)
    sizes, times = zip(*(point for points in series.values() for point in points), strict=True)
    # From zero, so that distances are ratios.
    axes.set(xlim=(0, 1.1 * max(sizes)), ylim=(0, 1.1 * max(times)), title=title)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def draw(records, path):
    """Shows the card of the last record that has both figures. Returns whether there was one."""
    drawable = [record for record in records if _list_series([record])]
    if not drawable:
        return False
    card = next(iter(group(drawable[-1:])))
    panels = {name: _list_series(each) for name, each in group(records)[card].items()}
    panels = {name: series for name, series in panels.items() if series}
    columns = min(COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7, 2.9 * columns), 2.4 * rows + 1.2), layout="constrained")
    handles, notes = {}, {}
    for index, (name, series) in enumerate(panels.items()):
        axes, note = figure.add_subplot(rows, columns, index + 1), WORKLOADS[name].family.note
        notes |= {f"* {note}": None} if note else {}
        _draw_panel(axes, name + (" *" if note else ""), series)
        axes.set_xlabel("memory (GiB)" if index + columns >= len(panels) else "")
        axes.set_ylabel("step (ms)" if index % columns == 0 else "")
        handles |= {line.get_label(): line for line in axes.lines}
    labels = [label for label in ("memopt", *PEERS) if label in handles]
    figure.legend(
        [handles[label] for label in labels],
        labels,
        loc="outside upper center",
        ncols=min(5, len(labels)),
        frameon=False,
        title=f"{card}: lower and further left is better",
    )
    if notes:
        figure.supxlabel(
            textwrap.fill(" ".join(notes), int(14 * figure.get_figwidth())), size="small"
        )
    figure.savefig(path, dpi=110)
    return True
