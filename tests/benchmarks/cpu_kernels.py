"""Times `Client.local("cpu")` beside torch eager, on the same number of threads.

python -m tests.benchmarks.cpu_kernels --seed 1 --threads 1 --output cpu.json
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from normd.client import Client
from tests.benchmarks.kernel_cases import CHANNEL_OPS, ROW_OPS, Case, check, drawn, with_normd, with_torch

DTYPES = ("float16", "bfloat16", "float32", "float64")
FIXED = [
    *(Case(op, shape, dtype) for op in ROW_OPS for shape in [(16384, 64), (256, 768), (256, 4096)] for dtype in DTYPES),
    *(
        Case(op, shape, dtype, layout)
        for op in CHANNEL_OPS
        for shape, layout in [((8, 64, 56, 56), "nchw"), ((8, 56, 56, 64), "nhwc")]
        for dtype in DTYPES
    ),
]


def microseconds(functions, inputs, rounds=3, seconds=0.03):
    """The best of a few medians. The contenders take turns, so that a busy spell hits both."""
    best = {}
    for _ in range(rounds):
        for name, function in functions.items():
            times, stop = [], time.perf_counter() + seconds
            while len(times) < 3 or time.perf_counter() < stop:
                start = time.perf_counter()
                function(**inputs)
                times.append(time.perf_counter() - start)
            best[name] = min(best.get(name, float("inf")), statistics.median(times) * 1e6)
            time.sleep(0.02 * (torch.get_num_threads() > 1))  # torch's threads spin for a while after a call
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="draws 40 more cases, from 256 KiB to 64 MiB")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    client, results = Client.local("cpu", threads=arguments.threads), []
    for case in FIXED + list(drawn(arguments.seed, 40, 256 << 10, 64 << 20, DTYPES)):
        inputs, ours = case.inputs("cpu"), with_normd(case, client)
        check(case, ours, inputs)
        times = microseconds({"normd": ours, "torch": with_torch(case)}, inputs)
        speedup = times["torch"] / times["normd"]
        results.append({"case": str(case), "us": times, "speedup": speedup})
        print(
            f"{case!s:50}{times['normd']:10.0f} µs{times['torch']:10.0f} µs{speedup:7.2f}x{' slower' * (speedup < 1)}",
            flush=True,
        )
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    print(f"geometric mean: {mean:.2f}x")
    report = {
        "device": client.info().device,
        "torch": torch.__version__,
        "seed": arguments.seed,
        "threads": arguments.threads,
    }
    arguments.output.write_text(json.dumps(report | {"speedup": mean, "cases": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
