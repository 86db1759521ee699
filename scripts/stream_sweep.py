"""Seeded random models through Vela and the functional model, on every Ethos-U, in int8 and int16.

    python scripts/stream_sweep.py [--first 0] [--count 2000] [--jobs 2]

Each stream must equal the simulator's result at the first try. Exits 1 if the compile's own check had to step in, if a
stream is wrong on a fresh input, or if a model does not compile.
"""

import argparse
import collections
import multiprocessing
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from tangled_models import verdict_on

FINE = ("exact", "no stream")


def examine(seed: int) -> tuple[int, str]:
    try:
        return seed, verdict_on(seed)
    except Exception as error:
        return seed, f"failed: {type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    counts = collections.Counter[str]()
    with multiprocessing.Pool(args.jobs) as pool:
        for seed, verdict in pool.imap_unordered(examine, range(args.first, args.first + args.count)):
            counts[verdict.partition(":")[0]] += 1
            if verdict not in FINE:
                print(seed, verdict, flush=True)
    print(dict(counts))
    return int(any(verdict not in FINE for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
