"""Whether the cost of a step grows linearly with its number of metrics.

python benchmarks/many_metrics.py
"""

import logging

from harness import added, describe_machine, timed
from overhead import Loops


def main() -> None:
    logging.getLogger("flax_profiling").setLevel(logging.ERROR)
    print(describe_machine())
    costs = []
    for scalars, steps in ((100, 3000), (1000, 600)):
        loops = Loops(steps, scalars)
        wall, cpu = added(loops.bare, {"ours": loops.ours}, rounds=5)["ours"]
        timed(loops.check_nothing_is_dropped)
        costs.append(cpu / steps)
        wall, cpu = wall / steps * 1e6, cpu / steps * 1e6
        print(f"{scalars} metrics add {wall:.0f} µs a step, and {cpu:.0f} µs of CPU time")
    print(f"ten times the metrics cost {costs[1] / costs[0]:.1f} times the CPU time")


if __name__ == "__main__":
    main()
