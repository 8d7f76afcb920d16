"""The `paramtree` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from paramtree._base.errors import ParamtreeError
from paramtree._base.messages import listing
from paramtree._layout.layout import subset
from paramtree._storage.archive import Archive
from paramtree._storage.opening import reading
from paramtree._view.difference import Side, compare
from paramtree._view.summary import Summary


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="paramtree",
        description=(
            "Look into safetensors, .npz and Flax msgpack files, Hugging Face folders and Orbax "
            "directories."
        ),
        epilog="Exit status: 0, or 1 where diff finds a difference, or 2 on an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="list what a file holds, from its header alone")
    show.add_argument("file")
    show.add_argument(
        "--depth", type=int, metavar="N", help="show every row down to N levels, unfolded"
    )
    diff = commands.add_parser("diff", help="list what changed from file a to file b")
    diff.add_argument("a")
    diff.add_argument("b")
    args = parser.parse_args(argv)
    try:
        if args.command == "show":
            text, status = reading(args.file, lambda archive: _show(archive, args.depth)), 0
        else:
            found = reading(
                args.a, lambda a: reading(args.b, lambda b: compare(_side(a), _side(b)))
            )
            text, status = found._text(None), int(bool(found))
    except ParamtreeError as error:
        print(f"paramtree: {error}", file=sys.stderr)
        return 2
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As under `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _show(archive: Archive, depth: int | None) -> str:
    problems = archive.problems(archive.layout.paths)
    left_out = dict(problems)
    layout = subset(archive.layout, bytes(path not in left_out for path in archive.entries))
    described = archive.describe()
    table = str(Summary(layout, [described[path] for path in layout.paths], None, depth))
    return "\n".join([table, listing("Not counted:", problems, "")]) if problems else table


def _side(archive: Archive) -> Side:
    archive.check_readable(archive.layout.paths)
    return archive.describe(), lambda paths: archive.read(dict.fromkeys(paths))
