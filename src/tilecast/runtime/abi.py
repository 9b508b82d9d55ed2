"""The calling convention between the runtime and generated code. Stored modules freeze it.

Everything is an array of 64-bit words. A module exports two functions of one *call record*, which return 0, or
else the number of the requirement that failed, counted from 1:

    plan(call)    checks the sizes, and answers with the quantities that depend on them
    run(call)     launches the dispatches

The record is a `Call` header, then the addresses of the inputs and of the outputs, then the dynamic sizes, then
room for answers. After a failure the answers are the values for the requirement's message.

A kernel is `kernel(arguments, task, scratch)`. `run` starts one through the `launch` service, as
`launch(call, dispatch, kernel, arguments, tasks, threads)`, which returns when every task is done.
"""

from enum import IntEnum

SCRATCH_BYTES = 2 * 2**20  # Each thread's private memory.
ALIGNMENT = 64  # Of every tensor in the weights and in the workspace.
MOST_THREADS = 1024


class Call(IntEnum):
    LAUNCH = 0
    POOL = 1
    THREADS = 2
    WEIGHTS = 3
    WORKSPACE = 4
    SCRATCH = 5  # The calling thread's.
    TRACE = 6  # Null, or room for each dispatch's start and end, as two timespecs.
    ARGUMENTS = 16  # The words in between are zero, and are kept for further services.


class Pool(IntEnum):
    """The thread pool's record. Words that different threads write lie in different cache lines."""

    SYSCALL = 0  # The C library's functions.
    CLOCK_GETTIME = 1
    BUSY = 16
    UNFINISHED = 32
    KERNEL = 48
    ARGUMENTS = 49
    THREADS = 50
    WORKERS = 64  # One `Worker` for each thread, the caller's first.


class Worker(IntEnum):
    TASKS = 0  # The next task in the low half, and the end of this worker's range in the high half.
    ASLEEP = 1
    POOL = 2
    NUMBER = 3
    SCRATCH = 4
    WORDS = 16
