"""Launches what `compile_kernels` compiles, for compute-sanitizer to watch: `make sanitize`.

Each operand is an allocation of its own, rounded up only to the 16-byte blocks that the kernels may read.
"""

import sys

import cupy

from normd.kernels import JOB, open_device
from normd.wire.ops import Slot
from normd.wire.pieces import whole
from tests.compile_kernels import plans
from tests.reference import normal


def main(dtypes):
    backend, count = open_device("cuda")[0], 0
    cupy.cuda.set_allocator(None)
    for plan in plans():
        if plan.problem.dtypes[Slot.X] not in dtypes:
            continue
        # The second mean and scale send the rows round again, and through the rescaling.
        for offset, mean, scale in ((0, 0, 1), (1, 9, 1e30)):
            memory, addresses = [], [0] * len(Slot)
            for operand in (*plan.inputs, *plan.outputs):
                part = whole(plan).part(operand)
                values = normal(
                    min(part.size, 1 << 16), part.dtype, mean=mean, scale=1 if part.dtype == "float16" else scale
                )
                skipped = offset * values.itemsize
                memory.append(cupy.cuda.alloc(-(-(skipped + part.nbytes) // 16) * 16))
                addresses[operand.slot] = memory[-1].ptr + skipped
                if operand in plan.inputs:
                    host = values[None].repeat(-(-part.size // values.size), 0)
                    cupy.cuda.runtime.memcpy(
                        addresses[operand.slot], host.ctypes.data, part.nbytes, cupy.cuda.runtime.memcpyDefault
                    )
            if offset:
                backend.schedule({plan.problem: JOB.pack(*addresses, plan.units, plan.scalar)}).run()
            else:

                def scratch(size, memory=memory):
                    memory.append(cupy.cuda.alloc(size))
                    return memory[-1].ptr

                backend.enqueue(plan.problem, addresses, plan.units, plan.scalar, 0, scratch)
                cupy.cuda.runtime.deviceSynchronize()
            count += 1
    print(f"ran {count} calls in {', '.join(dtypes)}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32"])
