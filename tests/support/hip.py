"""Running a kernel that was launched through HIP, whose device memory is the host's."""

from tilecast import emulator
from tilecast.emulator.memory import GlobalMemory


def run_on_copies(kernel, grid, words, arrays):
    """The emulator has addresses of its own, so it sees copies of `arrays`, which are given by their addresses."""
    memory = GlobalMemory()
    copies = {start: memory.allocate(len(array)) for start, array in arrays.items()}
    for start, array in arrays.items():
        memory.view(copies[start], len(array))[:] = array

    def moved(word):
        return next((copies[s] + word - s for s, array in arrays.items() if 0 <= word - s < len(array)), word)

    emulator.run(kernel, grid, list(map(moved, words)), memory)
    for start, array in arrays.items():
        array[:] = memory.view(copies[start], len(array))
