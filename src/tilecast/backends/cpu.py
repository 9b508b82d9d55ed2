"""CPUs: one image holds the kernels and the host program."""

from collections.abc import Iterator
from functools import partial

from tilecast.backends.settings import Settings
from tilecast.passes.attention import fuse_attention
from tilecast.passes.faint_weights import drop_faint_weights
from tilecast.passes.fuse import fuse
from tilecast.passes.hoist_products import hoist_products
from tilecast.passes.integer_products import quantize_products, use_float_products, use_integer_products
from tilecast.passes.join_results import join_results
from tilecast.passes.keep_encoded import keep_encoded
from tilecast.passes.lay_out_weights import WeightPolicy, lay_out_weights
from tilecast.passes.layout import choose_layouts
from tilecast.passes.narrow_operands import convert_operands, for_vector_units
from tilecast.passes.outputs import own_outputs
from tilecast.passes.read_through_tables import read_through_tables
from tilecast.passes.simplify import simplify
from tilecast.passes.split_reductions import split_reductions
from tilecast.passes.winograd import use_winograd
from tilecast.program.backend import Backend, Pass
from tilecast.program.cpu_build import cpu_backend
from tilecast.support.dtypes import F32, I8, I16, I32, U8
from tilecast.targets.atoms import cpu_atoms
from tilecast.targets.cpu import Cpu

DEEPEST_HEAD = 1024


def _passes(cpu: Cpu, settings: Settings) -> Iterator[Pass]:
    yield drop_faint_weights
    yield hoist_products
    atoms = {dtype: found[0] for dtype in (U8, I8, I16) if (found := cpu_atoms(cpu, dtype, I8, I32))}
    if settings.precision == "int8":
        yield partial(quantize_products, rotates=True)
    if atoms:
        saturates = U8 in atoms and bool(atoms[U8].then)
        yield partial(use_integer_products, data_type=next(iter(atoms)), may_widen=saturates and I16 in atoms)
    else:
        yield use_float_products
    yield simplify
    yield keep_encoded
    yield fuse
    yield partial(fuse_attention, deepest_head=lambda _: DEEPEST_HEAD)
    yield partial(split_reductions, splits_contractions=False)
    yield partial(read_through_tables, rounds_operands=settings.rounding is not None)
    yield partial(convert_operands, rounding=settings.rounding, conversions=partial(for_vector_units, cpu))
    yield partial(choose_layouts, pads_channels=False, lanes=cpu.lanes(F32))
    yield use_winograd
    policy = WeightPolicy(
        settings.encoding,
        is_shared=settings.functions > 1,
        panel=cpu.panel,
        is_packed_anyway=lambda data, weight: bool(cpu_atoms(cpu, data, weight, F32)),
    )
    yield partial(lay_out_weights, policy=policy)
    yield own_outputs
    yield join_results


def backend(cpu: Cpu, settings: Settings) -> Backend:
    return cpu_backend(cpu, list(_passes(cpu, settings)), is_lossy=settings.encoding is not None)
