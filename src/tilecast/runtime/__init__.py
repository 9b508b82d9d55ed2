"""Loading and running compiled modules. Nothing here imports the compiler, LLVM, onnx or torch."""
