"""The machine's peak f32 rate, measured with a generated loop of nothing but independent multiply-adds."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilecast.codegen.link.linker import link
from tilecast.codegen.llvm import workers
from tilecast.codegen.llvm.cpu import machine, to_llvm
from tilecast.ir.expr import lane, variable
from tilecast.ir.expr.scalar import load, multiply_add
from tilecast.ir.kernel import Builder, Function
from tilecast.runtime.machine import address_of, map_code
from tilecast.support.dtypes import F32, POINTER
from tilecast.targets.cpu import host_cpu

SUMS = 12
STEPS = 10_000_000


def peak_flops(threads):
    """The best of several short runs, with one thread on each of the first cores."""
    cpu = host_cpu()
    width = cpu.lanes(F32)
    code = Builder()
    data = variable("data", POINTER, mutable=True)
    factor = code.let(load(data, lane(width), F32))
    sums = [code.local(load(data, n * width + lane(width), F32), lane(width)) for n in range(SUMS)]
    with code.loop(STEPS):
        for total in sums:
            code.assign(total, multiply_add(factor, factor, total))
    for n, total in enumerate(sums):
        code.store(data, n * width + lane(width), total)
    text = to_llvm([Function("spin", (data,), code.body)], cpu)
    image = link([(workers.translate(text, machine(cpu.architecture)).result(), {})], {})
    mapped = map_code(np.frombuffer(image.code, np.uint8))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(mapped) + image.symbols["spin"])

    def best_rate(core):
        os.sched_setaffinity(0, [core])
        zeros = np.zeros(SUMS * width, np.float32)
        times = []
        for _ in range(40):
            start = time.perf_counter()
            spin(address_of(zeros))
            times.append(time.perf_counter() - start)
        return 2 * width * SUMS * STEPS / min(times)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(best_rate, sorted(os.sched_getaffinity(0))[:threads]))
