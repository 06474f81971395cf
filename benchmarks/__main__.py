"""Print simsearch's time, ratio and peak memory beside its peers', and check that their answers agree (Linux)."""

import argparse
import os
from pathlib import Path

from benchmarks.harness import run_suite

SUITES = sorted(path.stem.removeprefix("suite_") for path in Path(__file__).parent.glob("suite_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the work whose name matches")
    parser.add_argument("--data", metavar="FOLDER", help="where abt_buy/, dblp_acm/ and banking77/ are")
    arguments = parser.parse_args()
    if arguments.data:
        os.environ["SIMSEARCH_BENCHMARK_DATA"] = arguments.data
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # each library picks its own kernel, unless a case says
        os.environ.pop(name, None)
    for suite in arguments.suites or SUITES:
        run_suite(f"suite_{suite}", arguments.only)


if __name__ == "__main__":
    main()
