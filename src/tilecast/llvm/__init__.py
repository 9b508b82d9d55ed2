"""From kernel IR to machine code: LLVM text, objects, and the linker."""
