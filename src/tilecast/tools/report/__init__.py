"""The page that `tilecast profile --html` writes."""

from collections.abc import Sequence
from pathlib import Path

from tilecast.runtime.arrays import Array
from tilecast.runtime.module import Module
from tilecast.runtime.profile import Profile
from tilecast.support.files import write_text
from tilecast.tools.report.page import render
from tilecast.tools.report.roofs import measure_roofs


def write_report(
    path: Path, title: str, module: Module, inputs: Sequence[Array], profile: Profile, dump: Path | None
) -> None:
    """`dump` is the folder that the module's compilation was dumped to, if it was."""
    assembly = module.assembly()
    if dump is not None and not assembly:
        assembly = {name: (dump / f"{name}.s").read_text() for name in {each.kernel for each in module.dispatches}}
    costliest = max(profile.spans, key=lambda span: span.flops, default=None)
    roofs = measure_roofs(module, costliest.name) if costliest and module.device != "emulator" else None
    shown = ", ".join(f"{spec.name}: {x.dtype}{list(x.shape)}" for spec, x in zip(module.inputs, inputs, strict=True))
    write_text(path, render(title, module, shown, profile, assembly, roofs))
