"""Tables and a chart, from the JSON of a run."""

from statistics import median

# The sweep's two sizes as factors, and the contender that each form of tree is compared with.
SIZES = {"small": 1, "large": 10}
PEER_OF = {"Params": "peer", "dict": "peer", "NNX": "NNX peer"}
# What the sweep aims at: the peer's time over ours, and our time at ten times the size.
LEAST_RATIO = 0.5
MOST_GROWTH = 20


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
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def table(headings, rows):
    rows = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def times(run):
    rows = []
    skipped = {}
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


def sweep(cases):
    """One row for each call and form that ran at both sizes, worst first."""
    by_name = {case["name"]: case for case in cases}
    ranked = []
    for name, small in by_name.items():
        call = name.removeprefix("sweep/").removesuffix("/small")
        large = by_name.get(f"sweep/{call}/large")
        if large is None:
            continue
        for form in PEER_OF:
            if "rounds" in small["rows"].get(form, {}):
                miss, cells = _sweep_row(small, large, form)
                ranked.append((miss, [call, form, *cells]))
    ranked.sort(reverse=True)
    headings = ["call", "form", "small", "large", "first", "growth", "first growth", "time"]
    legend = (
        "small and large: the peer's time over ours, at 24 and 240 leaves unless the row sets its "
        "own sizes. first: the same for the first large call. growth: our large time over our "
        "small one, repeated and first. time: ours, large. "
        f"A ! marks a ratio below {LEAST_RATIO}, or growth above {MOST_GROWTH}."
    )
    return f"{table(headings, [row for _, row in ranked])}\n\n{legend}"


def _sweep_row(small, large, form):
    """By what factor the form misses its aims at worst, and its cells."""
    peer = PEER_OF[form]
    ratios = [ratio(case, form, peer) for case in (small, large)]
    ours_small = small["rows"][form]
    ours_large = large["rows"][form]
    time = median(ours_large["rounds"])
    growths = [time / median(ours_small["rounds"]), ours_large["first"] / ours_small["first"]]
    first = large["rows"][peer]["first"] / ours_large["first"]
    cells = [
        *(_figure(x, is_miss=x < LEAST_RATIO) for x in ratios),
        _figure(first),
        *(_figure(x, is_miss=x > MOST_GROWTH) for x in growths),
        duration(time),
    ]
    return max(LEAST_RATIO / min(ratios), max(growths) / MOST_GROWTH), cells


def _figure(x, is_miss=False):
    digits = f"{x:.2g}" if x < 10 else f"{x:.0f}"
    return f"{digits} !" if is_miss else digits


def text(run):
    head = f"{run['hardware']}, JAX {run['jax']}, {run['bandwidth'] / 1e9:.1f} GB/s measured."
    if run["quick"]:
        head += " Quick mode: the trees are tiny, and these times mean nothing."
    swept = [case for case in run["cases"] if case["name"].startswith("sweep/")]
    others = run | {"cases": [case for case in run["cases"] if case not in swept]}
    parts = [head]
    if others["cases"]:
        parts += [times(others), *overviews(others)]
    if swept:
        parts.append(sweep(swept))
    return "\n\n".join(parts)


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
