"""Writing every stage of a compilation to a folder, for people to read."""

from pathlib import Path

from tilecast.files import PathLike, refusing_os_errors, write_text
from tilecast.host.build import Build
from tilecast.ir.graph import Graph
from tilecast.ir.printing import show_function, show_graph
from tilecast.llvm import workers


class Dump:
    def __init__(self, folder: PathLike) -> None:
        self._folder, self._graphs = Path(folder), 0
        with refusing_os_errors("create", folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def graph(self, stage: str, graph: Graph) -> None:
        write_text(self._folder / f"{self._graphs:02}_{stage}.ir", show_graph(graph))
        self._graphs += 1

    def code(self, build: Build) -> None:
        write_text(self._folder / "host.ll", build.host_llvm)
        texts = {kernel: build.kernel_llvm(kernel, name) for kernel, name in build.kernel_names.items()}
        assembly = {kernel: workers.translate(text, build.machine, as_assembly=True) for kernel, text in texts.items()}
        for kernel, shared in build.kernel_names.items():
            files = {
                "ir": f"# {kernel.nest}\n# {kernel.schedule}\n{show_function(kernel.function(shared))}",
                "ll": texts[kernel],
                "ptx" if build.machine.triple.startswith("nvptx") else "s": assembly[kernel].result().decode(),
            }
            for name in (dispatch.name for dispatch in build.host.dispatches if dispatch.kernel is kernel):
                for suffix, text in files.items():
                    write_text(self._folder / f"{name}.{suffix}", text.replace(shared, name))
