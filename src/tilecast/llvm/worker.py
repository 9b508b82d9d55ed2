"""A process that turns LLVM text into machine code. It is run as a script, and imports nothing of Tilecast.

LLVM ends its process on some errors, and llvmlite holds one lock around all of it; separate processes solve both.
"""

import signal
import sys
from multiprocessing.connection import Connection

from llvmlite import binding as llvm


def _translate(machine: llvm.TargetMachine, text: str, as_assembly: bool) -> bytes:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # The kernels come vectorised and unrolled as they should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    code: bytes = machine.emit_assembly(module).encode() if as_assembly else machine.emit_object(module)
    return code


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Register tiles fill every register, and a constant hoisted past one of them makes its whole loop spill.
    llvm.set_option("tilecast", "-disable-machine-licm")
    machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(opt=2, reloc="pic", codemodel="small")
    requests, replies = Connection(0, writable=False), Connection(1, readable=False)
    try:
        while True:
            text, as_assembly = requests.recv()
            replies.send_bytes(_translate(machine, text, as_assembly))
    except (EOFError, BrokenPipeError):
        pass


if __name__ == "__main__":
    main()
