"""The calling convention between the runtime and generated code. Stored modules freeze it.

Everything is an array of 64-bit words. Each of a module's functions has two entries. They take one *call record*, and
return 0, `FAILED`, or the number of the requirement that failed, counted from 1:

    plan(call)    checks the sizes, and works out the sizes that are derived from them
    run(call)     launches the dispatches

One that uses AMX has a third, `TILE_CHECK`.

The record is a `Call` header, then the addresses of the inputs and of the outputs, then the dynamic sizes, then
room for derived sizes. After a failure that room holds the values for the requirement's message.

A kernel is `kernel(arguments, task, scratch)`. `run` starts one through the `launch` service, as
`launch(call, dispatch, kernel, arguments, tasks, threads)`, which returns when every task is done. For anything else
it points `MESSAGE` at a `Request` and its words, and calls `service(call)`. That returns 0 or `FAILED`, and leaves any
reply in the message's first word.
"""

from enum import IntEnum

SCRATCH_BYTES = 2 * 2**20  # Each thread's private memory.
ALIGNMENT = 64  # Of every tensor in the weights and in the workspace.
MOST_THREADS = 1024
# The state of random numbers that name no seed: Philox's key and counter. Whoever holds it chooses the key.
UNSEEDED_STATE = "random numbers"
FAILED = -1  # A service has failed, or the caller has cancelled.


class Call(IntEnum):
    LAUNCH = 0
    POOL = 1
    THREADS = 2
    WEIGHTS = 3
    WORKSPACE = 4
    SCRATCH = 5  # The calling thread's.
    # Null, or room for each dispatch's start and end, as two timespecs. After all those, one in a loop adds up its
    # nanoseconds and its turns, in two words for each dispatch.
    TRACE = 6
    STATE = 7
    # Each growable buffer's address and capacity, then the data-dependent sizes. They start as 0, and outlast a call.
    LOCALS = 8
    SERVICE = 9
    MESSAGE = 10
    POLLS = 11  # Whether to ask now and then if the caller has cancelled.
    SPENT = 12  # The work since that was last asked.
    ARGUMENTS = 16  # The words in between are zero, and are kept for further services.


class Request(IntEnum):
    POLL = 0
    RESERVE = 1  # A growable buffer, and the bytes that it needs. Its contents may be lost.
    FETCH = 2  # The address of a word on the GPU.
    LAUNCH = 3  # The number of a GPU's dispatch.
    COLLECTIVE = 4  # Its number, and the address and the length of its source and of its target.


class Pool(IntEnum):
    """The thread pool's record. Words that different threads write lie in different cache lines."""

    SYSCALL = 0  # Linux's, which the pools of format versions 1 to 4 call in place of YIELD, WAIT and WAKE.
    READ_CLOCK = 1  # (clock, timespec)
    YIELD = 2  # ()
    WAIT = 3  # (semaphore). It may return early.
    WAKE = 4  # (semaphore)
    CLOCK = 5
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
    DISMISSED = 5  # Once it is set, the thread ends.
    THREAD = 6  # Its pthread_t, where that is kept.
    SEMAPHORE = 8  # And the words after it. Only the system knows what they hold.
    WORDS = 16


AMX = ("amx-tile", "amx-bf16", "amx-int8")  # A function needs these features only if it has the following entry.
TILE_CHECK = "check_tiles"  # It gives 0 if a small product comes out right.
WRONG_TILES = "AMX gives a wrong product on this CPU; compile the model for the target x86-64-v4-bf16"
ENTRIES = ("plan", "run", TILE_CHECK)
