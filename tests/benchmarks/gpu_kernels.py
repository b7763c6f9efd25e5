"""Times `Client.local("cuda")` beside torch eager, torch.compile and Liger, by CUDA graph replay.

python -m tests.benchmarks.gpu_kernels --seed 1 --output kernels.json
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from normd.client import Client
from tests.benchmarks import kernel_cases
from tests.benchmarks.kernel_cases import FIXED, check, drawn

BYTES_PER_MICROSECOND = 3.0e6  # the most that any kernel was seen to move on an H100
ROTATED_BYTES = 400e6  # eight times its L2 cache
LARGE_BYTES = 50e6


def input_sets(case):
    """Enough copies that no call finds its input in the L2 cache. A small case has too few for that."""
    return [case.inputs("cuda") for _ in range(min(max(math.ceil(ROTATED_BYTES / case.input_bytes), 2), 32))]


def device_microseconds(function, sets, replays=9, pause=0.2):
    """A capture frees torch's cached memory. The `pause` keeps any work that this leaves the driver out of the time."""
    function(**sets[0])
    graph, calls = torch.cuda.CUDAGraph(), sets * math.ceil(8 / len(sets))
    with torch.cuda.graph(graph):
        # Outputs are kept, so that each call writes to memory of its own.
        outputs = [function(**inputs) for inputs in calls]
    time.sleep(pause)
    times = []
    for _ in range(replays + 1):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        times.append((start, stop))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in times[1:]) * 1000 / len(outputs)


def host_microseconds(function, inputs):
    times = []
    for _ in range(25):
        start = time.perf_counter()
        function(**inputs)
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def peers(case):
    torch.compiler.reset()
    eager = kernel_cases.with_torch(case)
    found = {"eager": eager, "compile": torch.compile(eager, dynamic=False), "liger": kernel_cases.with_liger(case)}
    return {name: function for name, function in found.items() if function}


def fill_compiler_caches(case):
    # This process shares the card, so what it tunes is not kept.
    torch._inductor.config.autotune_local_cache = False
    inputs = case.inputs("cuda")
    for function in peers(case).values():
        function(**inputs)


def measure(case, client, with_peers):
    sets, ours = input_sets(case), kernel_cases.with_normd(case, client)
    check(case, ours, sets[0])
    contenders = {"normd": ours} | (peers(case) if with_peers else {})
    device = {name: device_microseconds(function, sets) for name, function in contenders.items()}
    target = 0.75 if case.is_odd or case.is_read_twice else 0.85 if case.is_backward else 0.9
    return {
        "case": str(case),
        "fixed": case in FIXED,
        "device_us": device,
        "host_us": {name: host_microseconds(function, sets[0]) for name, function in contenders.items()},
        "floor_us": case.floor_bytes(twice=True) / BYTES_PER_MICROSECOND,
        "read_twice": case.is_read_twice,
        "target": target if case.input_bytes >= LARGE_BYTES else None,
    }


def best_peer(result):
    return min((time for name, time in result["device_us"].items() if name != "normd"), default=math.nan)


def line(result):
    times, share = result["device_us"], result["floor_us"] / result["device_us"]["normd"]
    columns = "".join(f"{times.get(name, math.nan):9.1f}" for name in ("normd", "eager", "compile", "liger"))
    verdict = " under target" * (share < (result["target"] or 0)) + " behind a peer" * (
        times["normd"] > 1.05 * best_peer(result)
    )
    return f"{result['case']:50}{columns}{share:7.0%}{result['host_us']['normd']:6.0f}{verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="draws as many cases again as there are fixed ones")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    cases = FIXED + list(drawn(arguments.seed, len(FIXED), LARGE_BYTES, 400e6))
    if not arguments.no_peers:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        with ProcessPoolExecutor(min(os.cpu_count(), 14), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(fill_compiler_caches, cases))

    client, results = Client.local("cuda"), []
    print(f"{'microseconds':50}    normd    eager  compile    liger  floor  host")
    for case in cases:
        results.append(measure(case, client, not arguments.no_peers))
        print(line(results[-1]), flush=True)
    report = {"device": client.info().device, "torch": torch.__version__, "seed": arguments.seed, "cases": results}
    if not arguments.no_peers:
        large = [result for result in results if result["target"]]
        for name, peer in (("eager", lambda result: result["device_us"]["eager"]), ("best_peer", best_peer)):
            ratio = statistics.geometric_mean(peer(result) / result["device_us"]["normd"] for result in large)
            report[f"speedup_over_{name}"] = ratio
            print(f"geometric mean over {name}: {ratio:.2f}x")
    arguments.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
