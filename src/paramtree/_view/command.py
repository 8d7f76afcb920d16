"""The `paramtree` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from paramtree._storage.archive import Archive
from paramtree._storage.opening import opened
from paramtree._tree.errors import ParamtreeError
from paramtree._view.difference import Side, compare
from paramtree._view.summary import Summary


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="paramtree",
        description=(
            "Look into safetensors files, Hugging Face folders, Orbax directories and .npz files."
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
            with opened(args.file) as archive:
                described = list(archive.describe().values())
                text, status = str(Summary(archive.layout, described, None, args.depth)), 0
        else:
            with opened(args.a) as a, opened(args.b) as b:
                found = compare(_side(a), _side(b))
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


def _side(archive: Archive) -> Side:
    return archive.describe(), lambda paths: archive.read(dict.fromkeys(paths))
