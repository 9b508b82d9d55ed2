"""A process that turns LLVM text into machine code. It is run as a script, and imports nothing of Tilecast.

LLVM ends its process on some errors, and llvmlite holds one lock around all of it; separate processes solve both.
"""

import signal
import sys
from functools import cache
from multiprocessing.connection import Connection

from llvmlite import binding as llvm


@cache
def _machine(triple: str, chip: str, features: str) -> llvm.TargetMachine:
    return llvm.Target.from_triple(triple).create_target_machine(chip, features, opt=2, reloc="pic", codemodel="small")


def _optimized(machine: llvm.TargetMachine, text: str, level: int) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # The kernels come vectorised and unrolled as they should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    for option in sys.argv[1:]:
        llvm.set_option("tilecast", option)
    requests = Connection(0, writable=False)
    replies = Connection(1, readable=False)
    try:
        while True:
            text, (triple, chip, features, level), as_assembly = requests.recv()
            machine = _machine(triple, chip, features)
            module = _optimized(machine, text, level)
            replies.send_bytes(machine.emit_assembly(module).encode() if as_assembly else machine.emit_object(module))
    except (EOFError, BrokenPipeError):
        pass


if __name__ == "__main__":
    main()
