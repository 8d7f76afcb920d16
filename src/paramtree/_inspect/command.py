"""The `paramtree` command."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from paramtree._base.arrays import AnyArray
from paramtree._base.errors import FileFormatError, ParamtreeError
from paramtree._base.messages import listing, listings, printable, shorten
from paramtree._inspect.difference import Diff, Side, compare
from paramtree._inspect.statistics import NonFinite
from paramtree._inspect.summary import Summary
from paramtree._inspect.values import Values, count_here, values_of
from paramtree._layout.layout import Layout
from paramtree._storage.archive import Archive
from paramtree._storage.formats.detect import read_with
from paramtree._storage.loading import under_scope
from paramtree._storage.places import full_path
from paramtree._storage.retention import Retention, by_score, scores_of


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _run_show(args) if args.command == "show" else _run_diff(args)
    except Exception as error:
        # Left uncaught, it would give the exit status 1, which here means that files differ.
        message = str(error) if isinstance(error, ParamtreeError) else printable(repr(error))
        print(f"paramtree: {message}", file=sys.stderr)
        return 2


def _run_show(args: argparse.Namespace) -> int:
    try:
        text = read_with(args.file, partial(_show, args.depth, args.values))
    except FileFormatError:
        for line in _steps(args.file):  # For a damaged run, they show which steps are left.
            _print(line)
        raise
    _print("\n".join([*_steps(args.file), text]))
    return 0


def _run_diff(args: argparse.Namespace) -> int:
    def of_files(a: Archive, b: Archive) -> Diff:
        first = _side(under_scope(a, args.scope_a))
        second = _side(under_scope(b, args.scope_b))
        return compare(first, second, args.where, args.rtol, args.atol)

    found = read_with(args.a, lambda a: read_with(args.b, partial(of_files, a)))
    _print(found._text(None))
    return 1 if found else 0


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Without this, Python would fail once more when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A closed pipe, as under `| head`, is no error.
            raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paramtree",
        description=(
            "Look into safetensors, .npz and Flax msgpack files, Hugging Face folders, Orbax "
            "directories and runs of Checkpoints. All but Orbax's may be at a URL."
        ),
        epilog="Exit status: 0, or 1 where diff finds a difference, or 2 on an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser(
        "show", help="list what a file holds, from its header alone, and the steps of a run"
    )
    show.add_argument("file")
    show.add_argument(
        "--depth", type=int, metavar="N", help="show every row down to N levels, unfolded"
    )
    show.add_argument(
        "--values",
        action="store_true",
        help="read every leaf, for its mean, standard deviation, range, NaNs and infinities",
    )
    diff = commands.add_parser("diff", help="list what changed from file a to file b")
    diff.add_argument("a")
    diff.add_argument("b")
    for side in "ab":
        text = f"take the part of {side} under this path, like 'params', as if it were the file"
        diff.add_argument(f"--scope-{side}", metavar="PATH", help=text)
    diff.add_argument(
        "--where",
        action="append",
        metavar="GLOB",
        help="compare only these leaves, like 'h/0' or '**/bias'; may be repeated",
    )
    for flag in ("--rtol", "--atol"):
        text = "a float has moved if it differs by more than ATOL + RTOL * abs(a)"
        diff.add_argument(flag, type=float, default=0, help=text)
    return parser


def _steps(path: str) -> list[str]:
    """The lines that come first for a run of `Checkpoints`."""
    folder = full_path(path, "show")
    steps = Retention().survey(folder) if folder.is_dir() else {}
    if not steps:
        return []
    best = by_score(scores_of(steps))[:1]
    rows = []
    for n, step in steps.items():
        if step.is_damaged:
            text = "damaged"
        elif step.record and step.record.score is not None:
            text = f"score {step.record.score:.8g}"
        else:
            text = ""
        rows.append((str(n), f"{text}, the best" if n in best else text))
    return [listing("Steps:", rows, f"Step {max(steps)}:", len(rows))]


def _show(depth: int | None, with_values: bool, archive: Archive) -> str:
    problems = archive.problems(archive.layout.paths)
    left_out = dict(problems)
    layout = archive.layout.subset(bytes(path not in left_out for path in archive.entries))
    described = archive.describe()
    summary = Summary(layout, [described[path] for path in layout.paths], None, depth)
    table = summary._with_values(*_values(archive, layout)) if with_values else str(summary)
    values = archive.extras.values
    texts = [(path, shorten(repr(x))) for path, x in values.items() if x is not None]
    lists = listings({"Values that are no arrays:": texts, "Not counted:": problems})
    notes = [
        (key, shorten(json.dumps(x, ensure_ascii=False), 1000))
        for key, x in archive.metadata.items()
    ]
    if notes:
        lists.append(listing("Metadata:", notes, "", len(notes)))
    return "\n".join([table, *lists])


def _values(archive: Archive, layout: Layout) -> tuple[dict[int, Values], dict[str, NonFinite]]:
    """Read each leaf but the keys. Its values go by its position, and its counts by its path."""
    paths = [path for path in layout.paths if archive.entries[path].key_impl is None]
    values = {}
    counts = {}
    for path, x in zip(paths, _stream(archive, paths), strict=True):
        if described := values_of(np.asarray(x)):
            values[layout.index[path]] = described
        found = count_here(x)
        if found.nan or found.inf:
            counts[path] = found
    return values, counts


def _side(archive: Archive) -> Side:
    read = partial(_stream, archive)
    return Side(
        archive.layout, archive.describe(), archive.extras.values, read, archive.check_readable
    )


def _stream(archive: Archive, paths: Sequence[str]) -> Iterator[AnyArray]:
    return archive.read(dict.fromkeys(paths))
