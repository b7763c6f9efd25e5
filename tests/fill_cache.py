"""Compiles the CPU's kernels into their cache, each once. Otherwise the tests' workers each compile the same ones."""

from concurrent.futures import ProcessPoolExecutor

from normd.kernels import open_device
from normd.wire.ops import Slot
from tests.compile_kernels import plans


def compile_for(problem):
    open_device("cpu")[0].schedule({problem: b""}).run()


if __name__ == "__main__":
    problems = (plan.problem for plan in plans())
    distinct = {
        (each.kind, each.kind == "normalize" and each.repeats > 1, each.dtypes[Slot.X]): each for each in problems
    }
    with ProcessPoolExecutor() as pool:
        list(pool.map(compile_for, distinct.values()))
