"""Times every op and dtype through each interface, on shapes from a seed, and ranks them to find cliffs.

A case is set beside its friendly neighbour: float32 layer norm of as many bytes, 4096 wide, through the same interface.
Throughput counts the bytes of the inputs and outputs together.

python -m tests.benchmarks.sweep --device cpu --seed 1 --output sweep.json
"""

import argparse
import itertools
import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from normd.cli.load import plan_for
from normd.server.settings import usable_cores
from normd.wire.dtypes import ITEMSIZE, numpy_dtype
from normd.wire.ops import OPS, Axes
from tests.benchmarks.interfaces import NAMES, interfaces


def drawn(draw, op, dtype, size):
    """A shape of about `size` bytes, whose row length or channels and plane are any numbers."""
    values = size // ITEMSIZE[dtype]

    def spread(low, high):
        return round(math.exp(draw.uniform(math.log(low), math.log(max(high, low)))))

    if op.axes is Axes.ROWS:
        sample = (spread(32, min(values, 100_000)),)
    else:
        channels = spread(3, min(values // 16, 1024))
        sample = (channels, spread(16, min(values // channels, 50_000)))
    return (max(values // math.prod(sample), 1), *sample)


def arguments_for(plan, strided):
    def values(shape, dtype, step=1):
        pattern = np.random.default_rng(0).uniform(1, 100, 10_007).astype(numpy_dtype(dtype))
        return np.resize(pattern, (*shape[:-1], shape[-1] * step))[..., ::step]

    return {
        operand.name: values(*tensor, 1 + (strided and operand.name == "x")) for operand, tensor in plan.inputs.items()
    } | plan.parameters


def seconds(call):
    """The best of a few calls. The first of a small case compiles, if it must."""
    times = []
    while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 0.15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--powers", type=int, nargs="+", default=[10, 15, 20, 25, 30], help="of two, in bytes of x")
    parser.add_argument("--cases", type=int, default=57, help="the most at each size; an eighth as many from 128 MiB")
    parser.add_argument("--interfaces", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    draw, results = random.Random(options.seed), []
    kinds = [(op, dtype) for op in OPS.values() for dtype in op.dtypes]
    with interfaces(options.device) as ways, ThreadPoolExecutor(usable_cores()) as pool:
        for size in (1 << power for power in options.powers):
            chosen = draw.sample(kinds, min(options.cases // (8 if size >= 1 << 27 else 1), len(kinds)))
            cases = [("layer_norm", (max(size >> 14, 1), min(size // 4, 4096)), "float32", False)]
            cases += [(op.name, drawn(draw, op, dtype, size), dtype, draw.random() < 0.2) for op, dtype in chosen]
            if size < 1 << 27:  # compiles side by side
                calls = [(op, arguments_for(plan_for(op, shape, dtype), False)) for op, shape, dtype, _ in cases]
                list(pool.map(lambda call: ways["Client"](*call)(), calls))
            friendly = {}
            for op, shape, dtype, strided in cases:
                plan = plan_for(op, shape, dtype)
                arguments = arguments_for(plan, strided)
                moved = sum(tensor.nbytes for tensor in itertools.chain(plan.inputs.values(), plan.outputs.values()))
                for name in options.interfaces:
                    if not (call := ways[name](op, arguments)):
                        continue
                    taken = seconds(call)
                    rate, usual = moved / taken, friendly.setdefault(name, (moved / taken, taken))
                    case = f"{op} {'x'.join(map(str, shape))} {dtype}{' strided' * strided}"
                    # Below a few pieces' worth, time is the call's own and not its bytes'.
                    share = max(rate / usual[0], usual[1] / taken)
                    results.append({"case": case, "through": name, "bytes": size, "ms": taken * 1000, "share": share})
            print(f"{size:>12,} bytes, ms:", *(f"{name} {taken * 1000:.3g}," for name, (_, taken) in friendly.items()))
    options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{sum(result['share'] < 0.5 for result in results)} of {len(results)} are below half; the worst:")
    for result in sorted(results, key=lambda result: result["share"])[:25]:
        print(f"{result['case']:60}{result['through']:12}{result['ms']:10.3f} ms{result['share']:6.0%}")


if __name__ == "__main__":
    main()
