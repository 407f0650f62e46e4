"""`make bench`. Names on the command line pick benchmarks. Exits with 1 if a goal is missed."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks import goals
from tests.benchmarks.real_loop import real_loop
from tests.support.mongo import ReplicaSet

BENCHMARKS = (
    goals.reads,
    goals.increases,
    goals.deletes,
    goals.stalls,
    goals.idle,
    goals.ten_times,
    real_loop,
)


def figure(value, unit):
    if unit == "B":
        return f"{value / 1e6:.0f} MB"
    if unit == "s":
        return f"{value:.3g} s" if value >= 1 else f"{value * 1000:.3g} ms"
    return str(value)


def line(*cells):
    widths = (74, 9, 9, 6, 11)
    print("|", " | ".join(f"{c:<{w}}" for c, w in zip(cells, widths, strict=True)), "|", flush=True)


def main(names):
    known = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if unknown := set(names) - known.keys():
        sys.exit(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    line("What / against what", "Measured", "Against", "Ratio", "Goal")
    line(*["---"] * 5)
    missed = False
    with TemporaryDirectory(prefix="bench-") as folder, ReplicaSet(Path(folder)) as mongo:
        for name in names or known:
            for row in known[name](mongo):
                ratio = f"{row.measured / row.against:.3g}" if row.against else ""
                limit = f"{row.goal:g}" if row.goal and row.against else "0"
                goal = "" if row.goal is None else f"{limit} {'met' if row.met else 'MISSED'}"
                figures = (figure(value, row.unit) for value in (row.measured, row.against))
                line(row.what, *figures, ratio, goal)
                missed |= not row.met
    sys.exit(missed)


main(sys.argv[1:])
