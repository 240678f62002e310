"""Whether memory and the cost of a live goodput update stay flat over a million real steps.

python benchmarks/long_run.py [--steps N]
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time

import psutil
from harness import describe_machine
from overhead import Loops

import flax_profiling as fp
from flax_profiling._metrics.goodput import GoodputPublisher


class Probe(fp.Callback):
    def __init__(self, steps: tuple[int, ...]) -> None:
        self.steps = steps

    def on_step_end(self, run: fp.Run, step: fp.Step) -> None:
        if step.number not in self.steps:
            return
        with run.span("probe"):
            time.sleep(1)  # The publisher catches up.
            publisher = next(each for each in run.callbacks if isinstance(each, GoodputPublisher))
            costs = []
            for _ in range(51):
                began = time.thread_time()
                publisher.publish(run)
                costs.append(time.thread_time() - began)
        resident = psutil.Process().memory_info().rss / 1e6
        update = statistics.median(costs) * 1e6
        print(
            f"step {step.number:>9,}: {resident:6.1f} MB resident, goodput update {update:.0f} µs"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    logging.getLogger("flax_profiling").setLevel(logging.ERROR)
    print(describe_machine())
    loops = Loops(steps)
    callbacks = [
        fp.ProfileCallback(),
        fp.MetricsCallback(),
        fp.GoodputCallback(),
        fp.HealthCallback(),
        Probe((1000, steps // 10, steps // 2, steps)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = fp.Trainer(loops.step, output_dir=folder, callbacks=callbacks)
        result = trainer.fit(loops.state, itertools.repeat(0), max_steps=steps)
        summary = fp.load_job(result.directory).summary()
        dropped = [f for f in summary["findings"] if f["kind"] == "delivery_failed"]
        print(f"{summary['step']:,} steps stored, {len(dropped)} failed deliveries")


if __name__ == "__main__":
    main()
