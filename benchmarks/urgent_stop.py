"""How long an urgent stop holds the loop of the process that asks for it, in a large job.

    python benchmarks/urgent_stop.py [--processes N] [--rounds N]

The processes are threads that share one client of JAX's real coordination service, and so one GIL.
"""

import argparse
import concurrent.futures
import itertools
import random
import socket
import statistics
import sys
import time

import jax

from flax_profiling._jax import distributed
from flax_profiling._run.cluster import mailbox
from flax_profiling._run.cluster.cluster import ServiceCluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    count = options.processes
    # Otherwise a thousand threads would each wake 200 times a second to ask for the GIL.
    sys.setswitchinterval(10.0)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mailbox._run_numbers = itertools.repeat(0)  # All belong to one run.
    clusters = [ServiceCluster(i, count, distributed.coordination_client()) for i in range(count)]
    for cluster in clusters:
        cluster.start(print)
    seconds = []
    for point in range(0, 2 * options.rounds, 2):
        time.sleep(1 + random.random())
        asker = random.choice(clusters)
        began = time.perf_counter()
        asker.propose("stop", "preempted", urgent=True)
        asker.poll(point)
        seconds.append(time.perf_counter() - began)
        time.sleep(1)
        for cluster in clusters:
            cluster.poll(point + 1)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda cluster: cluster.close(None), clusters))
    median, longest = statistics.median(seconds), max(seconds)
    print(f"{count} processes: median {median:.2f} s, at most {longest:.2f} s")


if __name__ == "__main__":
    main()
