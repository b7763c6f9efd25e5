"""Compiles every family of CUDA kernels, in each of its modes and dtypes. It needs no card.

For sm_80 it takes one variant of each family, dtype and way of loading: little of the source differs by card.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from normd.cli.load import plan_for
from normd.kernels.cuda.compiler import compile_variant
from normd.kernels.cuda.launches import program
from normd.kernels.cuda.tilings import Card
from normd.wire.dtypes import TensorType
from normd.wire.ops import OPS, Axes
from normd.wire.plans import plan_call

ROWS = [(700, 3), (40, 75), (70, 768), (9, 4099), (3, 40_000), (2, 140_001)]
IMAGES = [(512, 64), (4, 64, 3), (8, 224, 7, 7), (2, 2, 400, 400)]


def plans():
    for op in OPS.values():
        for shape, dtype in itertools.product(ROWS if op.axes is Axes.ROWS else IMAGES, op.dtypes):
            yield plan_for(op.name, shape, dtype)
    for shape, dtype in itertools.product(ROWS, OPS["layer_norm"].dtypes):
        x = TensorType(shape, dtype)
        yield plan_call("layer_norm_forward", {"x": x, "residual": x}, {})
        yield plan_call("group_norm", {"x": TensorType((2, shape[1], 8), dtype)}, {"groups": 2, "layout": "nhwc"})


def main():
    jobs = {
        (launch.variant, arch)
        for index, plan in enumerate(plans())
        for arch in (80, 90)
        for launch in program(plan.problem, plan.units, True, index % 2 == 0, Card(arch, 108)).launches
    }
    older = {
        (variant.kernel, variant.x, variant.aligned): (variant, arch) for variant, arch in sorted(jobs) if arch == 80
    }
    jobs = {job for job in jobs if job[1] == 90} | set(older.values())
    families = {
        file.name.removesuffix(".cu")
        for file in files("normd.kernels.cuda").joinpath("source").iterdir()
        if file.name.endswith(".cu")
    }
    for arch in (80, 90):
        assert {variant.kernel for variant, each in jobs if each == arch} == families
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: compile_variant(*job), jobs))
    print(f"compiled {len(jobs)} variants of {len(families)} kernel families for sm_80 and sm_90")


if __name__ == "__main__":
    main()
