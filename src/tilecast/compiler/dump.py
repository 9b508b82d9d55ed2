"""Writing every stage of a compilation to a folder, for people to read."""

from collections.abc import Mapping
from pathlib import Path

from tilecast.ir.graph import Graph
from tilecast.ir.graph.printing import show_graph
from tilecast.ir.kernel.printing import show_function
from tilecast.program.build import Build
from tilecast.support.files import PathLike, refusing_os_errors, replacing, write_text


class Dump:
    def __init__(self, folder: PathLike) -> None:
        self._folder = Path(folder)
        self._graphs = 0
        with refusing_os_errors("create", folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def graphs(self, stage: str, graphs: Mapping[str, Graph]) -> None:
        text = "\n".join(f"# function {name!r}\n{show_graph(graph)}" for name, graph in graphs.items())
        write_text(self._folder / f"{self._graphs:02}_{stage}.ir", text)
        self._graphs += 1

    def code(self, functions: Mapping[str, Build]) -> None:
        for number, build in enumerate(functions.values()):
            write_text(self._folder / f"host{number or ''}.ll", build.host_llvm)
            self._kernels(build)

    def _kernels(self, build: Build) -> None:
        pending = {kernel: build.listings(kernel, name) for kernel, name in build.kernel_names.items()}
        for kernel, shared in build.kernel_names.items():
            files = pending[kernel]() | {
                "ir": f"# {kernel.nest}\n# {kernel.schedule}\n{show_function(kernel.function(shared))}".encode(),
                "ll": build.kernel_llvm(kernel, shared).encode(),
            }
            for name in (dispatch.name for dispatch in build.host.dispatches if dispatch.kernel is kernel):
                for suffix, contents in files.items():
                    with replacing(self._folder / f"{name}.{suffix}") as file:  # A binary keeps its kernel's name.
                        file.write(contents if suffix == "hsaco" else contents.replace(shared.encode(), name.encode()))
