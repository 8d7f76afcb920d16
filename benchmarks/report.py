"""Tables and a chart, from the JSON of a run."""

from statistics import median


def ratio(case, contender, against=None):
    """The median, over the rounds, of the peer's time over the contender's."""
    peer = case["rows"][against or next(iter(case["rows"]))]
    if "skipped" in peer:
        return None
    return median(
        a / b for a, b in zip(peer["rounds"], case["rows"][contender]["rounds"], strict=True)
    )


def share(run, case, contender):
    return (
        case["nbytes"]
        * case["passes"]
        / median(case["rows"][contender]["rounds"])
        / run["bandwidth"]
    )


def duration(seconds):
    unit, scale = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    )
    return f"{seconds * scale:.3g} {unit}"


def table(headings, rows):
    rows = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def times(run):
    rows, skipped = [], {}
    for case in run["cases"]:
        for name, row in case["rows"].items():
            if "skipped" in row:
                skipped[name] = f"{name} is skipped: {row['skipped']}."
                continue
            speed = ratio(case, name)
            rows.append(
                [
                    case["name"],
                    name,
                    duration(median(row["rounds"])),
                    f"{speed:.2f}" if speed else "",
                    f"{share(run, case, name):.0%}" if case["passes"] else "",
                    duration(row["first"]),
                    "" if row["memory"] is None else f"{row['memory'] / 1e6:.0f} MB",
                ]
            )
    headings = ["work", "contender", "time", "ratio", "bandwidth", "first call", "peak memory"]
    return "\n\n".join([table(headings, rows), *skipped.values()])


def overviews(run):
    """For each set of contenders, a table of the peer's time and of the others' ratios to it."""
    groups = {}
    for case in run["cases"]:
        peer, *others = (name for name, row in case["rows"].items() if "skipped" not in row)
        headings = "work", f"{peer}, time", *(f"{name}, ratio" for name in others)
        groups.setdefault(headings, []).append(
            [
                case["name"],
                duration(median(case["rows"][peer]["rounds"])),
                *(f"{ratio(case, name, peer):.2f}" for name in others),
            ]
        )
    return [table(headings, rows) for headings, rows in groups.items()]


def text(run):
    head = f"{run['hardware']}, JAX {run['jax']}, {run['bandwidth'] / 1e9:.1f} GB/s measured"
    note = " Quick mode: the trees are tiny, and these times mean nothing." * run["quick"]
    return "\n\n".join([f"{head}.{note}", times(run), *overviews(run)])


def chart(run, file):
    """How much faster than jitted, donating optax each form is."""
    from matplotlib.figure import Figure

    cases = [case for case in run["cases"] if case["name"].split("/")[0] in ("polyak", "adam")]
    cases = [case for case in cases if "Packed" in case["rows"]]
    figure = Figure(figsize=(7, 1.2 + 0.42 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, color) in zip(
        (-0.2, 0.2), {"Params": "#9db8d6", "Packed": "#1f5fa8"}.items(), strict=True
    ):
        bars = axes.barh(
            [i + offset for i in range(len(cases))],
            [ratio(case, name) for case in cases],
            0.38,
            label=name,
            color=color,
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("optax's time over paramtree's (the line is a tie)")
    axes.set_title(f"{run['hardware']}, JAX {run['jax']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=130)
