"""Measure paramtree beside its peers, on whichever backend JAX finds."""

import argparse
import gc
import json
import os
import platform
import re
import sys
from pathlib import Path

import jax

from benchmarks import (
    agent,
    arithmetic,
    checkpoints,
    clipping,
    files,
    frameworks,
    lowrank,
    measure,
    populations,
    report,
    sweep,
    tables,
    training,
    updates,
    vectors,
)

MODULES = (
    agent,
    updates,
    clipping,
    training,
    populations,
    lowrank,
    tables,
    vectors,
    arithmetic,
    frameworks,
    files,
    checkpoints,
    sweep,
)


def hardware():
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--filter",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="run the cases whose name it finds, like 'adam/'",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="tiny trees and one round: checks the results, and measures nothing",
    )
    parser.add_argument("--torch", action="store_true", help="run PyTorch on the CPU too")
    parser.add_argument(
        "--json", type=Path, default="bench.json", metavar="FILE", help="where to write the run"
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="print this earlier run instead of measuring"
    )
    parser.add_argument("--chart", type=Path, metavar="PNG", help="draw the Polyak and Adam ratios")
    args = parser.parse_args(argv)
    if args.report:
        run = json.loads(args.report.read_text())
    else:
        cases = [case for module in MODULES for case in module.cases(args)]
        chosen = [case for case in cases if args.filter.search(case.name)]
        if not chosen:
            parser.error(f"no case matches. There are: {', '.join(case.name for case in cases)}")
        run = {
            "hardware": hardware(),
            "backend": jax.default_backend(),
            "jax": jax.__version__,
            "devices": jax.device_count(),
            "quick": args.quick,
        }
        run |= {"bandwidth": measure.bandwidth(args.quick), "cases": []}
        for case in chosen:
            print(case.name, file=sys.stderr)
            if not args.quick:  # No case may profit from what an earlier one traced or compiled.
                jax.clear_caches()
                gc.collect()
            run["cases"].append(measure.run(case, args.quick))
            args.json.write_text(json.dumps(run, separators=(",", ":")) + "\n")
    print(report.text(run))
    if args.chart:
        report.chart(run, args.chart)


if __name__ == "__main__":
    # Two devices make a mesh, and stand for a machine that has a GPU beside its CPU.
    jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 2)))
    main()
