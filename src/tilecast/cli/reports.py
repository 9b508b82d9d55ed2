"""What the commands print."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from tilecast.errors import printable as printable
from tilecast.runtime.module import Module
from tilecast.runtime.profile import Profile
from tilecast.runtime.signature import TensorSpec

_SOURCES_SHOWN = 3


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(name, justify="right" if name in numeric else "left") for name in columns), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)  # Names must never be cut short.
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_sources(sources: Sequence[dict[str, str]]) -> str:
    more = f" and {len(sources) - _SOURCES_SHOWN} more" if len(sources) > _SOURCES_SHOWN else ""
    return ", ".join(f"{source['op']} {source['node']}" for source in sources[:_SOURCES_SHOWN]) + more


def print_profile(profile: Profile) -> None:
    total = max(profile.seconds, 1e-9)

    def row(name: str, seconds: float, flops: int, source: str) -> list[str]:
        rate = f"{flops / max(seconds, 1e-9) / 1e9:.1f}" if flops else "-"
        return [name, f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}", rate, source]

    rows = [row(span.name, span.seconds, span.flops, show_sources(span.sources)) for span in profile.spans]
    rows.append(row("total", profile.seconds, sum(span.flops for span in profile.spans), ""))
    columns = ["dispatch", "time (ms)", "share", "GFLOP/s", "source"]
    if conflicts := [span.bank_conflicts for span in profile.spans if span.bank_conflicts is not None]:
        columns.insert(-1, "bank conflicts")
        for cells, cycles in zip(
            rows, [*(span.bank_conflicts or 0 for span in profile.spans), sum(conflicts)], strict=True
        ):
            cells.insert(-1, str(cycles))
    print_table(columns, rows, columns[1:-1])


def summary(module: Module) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}

    return {
        "target": module.target,
        "function": module.name,
        "functions": list(module.functions),
        "signature": {"inputs": list(map(tensor, module.inputs)), "outputs": list(map(tensor, module.outputs))},
        "memory": {"weight_bytes": module.weight_bytes, "workspace_bytes": module.workspace_bytes},
        "dispatches": list(map(asdict, module.dispatches)),
    }


def _show_bytes(count: int | str) -> str:
    return f"{count:,} bytes" if isinstance(count, int) else "depends on the dynamic dimensions"


def print_summary(module: Module) -> None:
    lines = [f"target     {module.target}"]
    if len(module.functions) > 1:
        lines.append(f"function   {module.name}, of {', '.join(module.functions)}")
    lines += [f"input      {spec.name}: {spec}" for spec in module.inputs]
    lines += [f"output     {spec.name}: {spec}" for spec in module.outputs]
    lines += [f"weights    {_show_bytes(module.weight_bytes)}", f"workspace  {_show_bytes(module.workspace_bytes)}"]
    lines += [f"dispatches {len(module.dispatches)}, with {len({d.kernel for d in module.dispatches})} kernels"]
    for dispatch in module.dispatches:
        lines += ["", dispatch.name, f"  source    {show_sources(dispatch.sources)}"]
        if dispatch.kernel != dispatch.name:
            lines.append(f"  kernel    that of {dispatch.kernel}")
            continue
        lines.append(f"  schedule  {', '.join(f'{k}={v}' for k, v in dispatch.schedule.items() if v is not None)}")
        lines += [f"  because   {reason}" for reason in dispatch.reasons]
    print("\n".join(map(printable, lines)))
