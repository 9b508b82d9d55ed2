"""Small random PyTorch programs, as Python text. A seed gives the same program on every run.

Steps are drawn from templates and tried in eager PyTorch, which rejects those that make no sense. A value is *exact*
while any correct implementation gives the same bits for it. Steps that jump, such as a sort or a comparison, take only
exact operands, so a rounding error can never grow into a different answer.
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F

BATCH = 40  # Programs of neighbouring seeds are compiled together, so they are of one flavour.
# Whether a program is dynamic, and whether it updates values in place. Either makes torch's export much slower.
FLAVOURS = [(False, False), (True, False), (False, True), (False, False), (True, True), (False, False)]
FLAVOURS += [(False, True), (True, False), (False, False), (False, False)]
DTYPES = (
    *["float32"] * 5,
    *("float64", "float16", "bfloat16"),
    *("int64", "int64", "int32", "int16", "int8", "uint8", "bool"),
)
EXTENTS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 17, 33, 70)
LARGEST_INPUT = 1500
LARGEST_VALUE = 6000
LARGEST_MAGNITUDE = 500

# In a template, x and y are values, d and e dimensions, i a position, j and k small counts, c a number, t a type,
# p a permutation, f a factor of the extent along d, and b a flag.
VIEWS = """
    {x}.permute({p})
    {x}.transpose({d}, {e})
    {x}.movedim({d}, {e})
    {x}.movedim({d}, 0)[{i}::{k}]
    {x}.movedim({d}, -1)[..., :{i}]
    {x}[..., {i}::{k}]
    {x}[..., {j}:-{k}]
    {x}.select({d}, {i})
    {x}.narrow({d}, {j}, {k})
    {x}.unsqueeze({d})
    {x}.unflatten({d}, ({f}, -1))
    {x}.diagonal({i}, {d}, {e})
    {x}.chunk(2, {d})[{b}]
"""
MAY_BE_VIEWS = """
    {x}.flatten()
    {x}.flatten({d})
    {x}.transpose({d}, {e}).reshape({x}.shape)
    {x}.transpose({d}, {e}).flatten(-2)
    {x}.reshape({f}, -1)
    {x}.contiguous()
"""
OVERLAPPING_VIEWS = """
    {x}.unfold({d}, {k}, {j} + 1)
    {x}.expand({k}, *{x}.shape)
    {x}.unsqueeze(-1).expand(*{x}.shape, 16)
    {x}.expand_as({y})
"""
EXACT = """
    {x}.flip({d})
    {x}.roll({i}, {d})
    {x}.roll({i})
    {x}.tile(({k}, {j} + 1))
    {x}.repeat_interleave({k}, {d})
    {x}.repeat_interleave(16, {d})
    torch.cat([{x}, {y}], {d})
    torch.cat([{x}.flip({e}), {x}, {x}], {d})
    torch.stack([{x}, {y}], {d})
    F.pad({x}, ({i}, {j}), value={k})
    F.pad({x}, ({j}, {k}, {i}, 1))
    F.pad({x}, ({j}, {k}), mode="reflect")
    F.pad({x}, ({k}, {j}, 1, 0), mode="replicate")
    F.pad({x}, ({j}, {k}), mode="circular")
    F.pixel_shuffle({x}, 2)
    F.pixel_unshuffle({x}, 2)
    F.interpolate({x}, scale_factor={k})
    {x}.tril({i})
    {x}.triu({i})
    {x}.diag_embed({i})
    {x}.index_select({d}, torch.tensor([{j}, 0, {j}]))
    {x}[..., torch.tensor([[{i}], [0]])]
    {x} + {y}
    {x} - {y}
    {x} * {y}
    {x} + {c}
    {x} * {c}
    {c} - {x}
    -{x}
    {x}.abs()
    {x}.relu()
    {x}.maximum({y})
    {x}.minimum({y})
    {x}.clamp({i}, 3)
    {x} + torch.arange({x}.shape[-1])
    {x} * {x}.shape[{d}]
    {x}.amax({d}, keepdim={b})
    {x}.amin(({d}, {e}), keepdim={b})
    {x}.max()
    {x}.sort({d}, descending={b}).values
    {x}.topk({k}, {d}, largest={b}).values
    {x}.diff(dim={d})
    F.max_pool1d({x}, {k}, {j} + 1, {k} // 2, ceil_mode={b})
    F.max_pool2d({x}, {k}, {j} + 1, {k} // 2, ceil_mode={b})
    F.max_pool2d(F.pad({x}, (1, {j}, {j}, 1)), 2)
"""
JUMPING = """
    {x} < {y}
    {x} == {y}
    {x} >= {c}
    {x}.isnan()
    torch.where({x} > {c}, {x}, {y})
    {x}.masked_fill({y} < {c}, {k})
    {x}.nan_to_num(1, 2, 3).clamp(0, 100).to({t}, copy=True)
    {x}.to(torch.promote_types({x}.dtype, {t}), copy=True)
    {x}.long().to({t}, copy=True) if not {x}.is_floating_point() else {x}.half().to({x}.dtype, copy=True)
    {x}.floor()
    {x}.round()
    {x}.sign()
    {x} // {k}
    {x} % -{k}
    {x}.fmod({k})
    {x} & {y}
    {x} ^ {y}
    ~{x}
    ({x} + 0) >> {j}
    {x}.any({d}, keepdim={b})
    {x}.all({d})
    {x}.argmax({d}, keepdim={b})
    {x}.argmin()
    {x}.min({d}).indices
    {x}.argsort(dim={d}, stable=True, descending={b})
    {x}.gather({d}, {y}.argsort(dim={d}, stable=True))
    {x}.scatter({d}, {x}.argsort(dim={d}, stable=True), {y})
    {x}.scatter_reduce({d}, ({x} > {c}).long(), {x}, "amax")
    {x}.count_nonzero({d})
    ({x} > {c}).cumsum({d})
"""
ROUNDING = """
    {x}.sum({d}, keepdim={b})
    {x}.sum(({d}, {e}))
    {x}.sum()
    {x}.mean({d}, keepdim={b})
    {x} - {x}.mean({d}, keepdim=True)
    {x}.var({d}, correction=0, keepdim={b})
    {x}.norm(dim={d})
    {x}.cumsum({d})
    {x}.cumsum({d}, dtype={x}.dtype)
    {x}.flatten().cumsum(0)
    {x}.clamp(-1, 1).cumprod({d})
    {x}.clamp(-1, 1).prod({d})
    {x}.logsumexp({d})
    {x}.softmax({d})
    {x}.log_softmax({d})
    F.layer_norm({x}.nan_to_num(1, 2, 3), {x}.shape[-1:], eps=0.5)
    F.rms_norm({x}, {x}.shape[-1:], eps=0.5)
    {x} / ({y}.abs() + 1)
    {x}.tanh()
    {x}.sigmoid()
    ({x}.abs() + 1).log()
    {x}.index_add({d}, torch.tensor([{j}, {j}]), {x}.narrow({d}, 0, 2))
    {x} @ {y}
    {x} @ {x}.mT
    {x}.mT @ {y}
    {x} @ weights({x}, {x}.shape[-1], {f})
    F.linear({x}, weights({x}, 20, {x}.shape[-1]), weights({x}, 20)).relu()
    F.conv1d({x}.nan_to_num(1, 2, 3), weights({x}, 5, {x}.shape[-2], {k}), None, {j} + 1, {j})
    F.conv2d({x}.nan_to_num(1, 2, 3), weights({x}, 18, {x}.shape[-3], {k}, 3), None, {j} + 1, 1)
    F.conv2d({x}.nan_to_num(1, 2, 3), weights({x}, {x}.shape[-3], 1, 3, {k}), None, 1, {j}, 1, {x}.shape[-3])
    F.conv_transpose1d({x}, weights({x}, {x}.shape[-2], 3, {k}), None, {j} + 1)
    F.avg_pool1d({x}, {k}, {j} + 1, {k} // 2, {b})
    F.avg_pool2d({x}, {k}, {j} + 1, {k} // 2, {b}, False)
    F.adaptive_avg_pool1d({x}, {k})
    F.scaled_dot_product_attention(*[{x}.nan_to_num(1, 2, 3).tanh()] * 3, is_causal={b})
"""
UPDATES = """
    {x}.add_({k})
    {x}.mul_({k})
    {x}.zero_()
    {x}.clamp_(max={k})
    {x}.add_({y}.clone())
    {x}.copy_({y}.to({x}.dtype, copy=True) if {y}.dtype == {x}.dtype else {x}.flip({d}))
    {x}.masked_fill_({y} > {c}, {k})
    {x}.index_put_((torch.tensor([{j}, -1]),), {x}.new_ones(()))
    {x}.select({d}, {i}).fill_({k})
    {x}[..., {j}::{k}].mul_(2)
"""


def _lines(*tables: str) -> list[str]:
    return [line.strip() for table in tables for line in table.strip().splitlines()]


def weights(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Constants of the model, rather than something that it computes."""
    count = math.prod(map(int, shape))
    if not count:
        raise ValueError("without channels, torch's convolutions give a shape that makes no sense")
    divisor = 8 if like.is_floating_point() else 1
    values = [(n * n % 7 - 2) / divisor for n in range(count)]
    return torch.tensor(values).to(like.dtype).view(*map(int, shape))


NAMES = {"torch": torch, "F": F, "weights": weights}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    dynamic: int | None  # Which dimension is.
    layout: str  # "dense", "reversed" for column-major, or "spaced" for every other element.
    has_extremes: bool

    def tensor(self, seed: int, length: int | None = None) -> torch.Tensor:
        """With `length` as the dynamic extent, if there is one."""
        shape = [length if d == self.dynamic and length is not None else n for d, n in enumerate(self.shape)]
        dtype = getattr(torch, self.dtype)
        generator = torch.Generator().manual_seed(seed)
        x = torch.randint(-8 if dtype.is_signed else 0, 9, shape, generator=generator)
        x = (x > 4) if dtype is torch.bool else (x / 4 if dtype.is_floating_point else x).to(dtype)
        if self.has_extremes and dtype is not torch.bool:
            if dtype.is_floating_point:
                extremes = [math.nan, math.inf, -math.inf, -0.0]
            else:
                extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
            picks = torch.randint(60, shape, generator=generator)
            x = torch.where(picks < 4, torch.tensor(extremes, dtype=dtype)[picks % 4], x)
        if self.layout == "reversed":
            order = list(reversed(range(x.ndim)))
            return x.permute(order).contiguous().permute(order)
        return torch.stack([x, x], -1)[..., 1] if self.layout == "spaced" else x


@dataclass
class Program:
    seed: int
    inputs: list[Input]
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    inexact: set[str] = field(default_factory=set)

    @property
    def is_dynamic(self) -> bool:
        return self.inputs[0].dynamic is not None

    def tensors(self, length: int | None = None) -> list[torch.Tensor]:
        return [each.tensor(2 * self.seed + n, length) for n, each in enumerate(self.inputs)]

    @cached_property
    def _code(self):
        return compile("\n".join(self.lines), f"<program {self.seed}>", "exec")

    def values(self, tensors) -> dict[str, torch.Tensor]:
        """Every value by its name."""
        values = {f"x{n}": x for n, x in enumerate(tensors)}
        exec(self._code, dict(NAMES), values)
        return values

    def __str__(self) -> str:
        head = f"def program_{self.seed}({', '.join(f'x{n}' for n in range(len(self.inputs)))}):"
        notes = [f"# x{n}: {each}" for n, each in enumerate(self.inputs)]
        return "\n    ".join([head, *notes, *self.lines, f"return {', '.join(self.results)}"])


def _random_inputs(rng: random.Random, is_dynamic: bool, layouts: list[str]) -> list[Input]:
    rank = rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4]) or int(is_dynamic)
    shape = [rng.choice(EXTENTS) for _ in range(rank)]
    while math.prod(shape) > LARGEST_INPUT:
        shape[rng.randrange(rank)] = rng.choice(EXTENTS[:6])
    dynamic = rng.randrange(rank) if is_dynamic else None
    if dynamic is not None:
        shape[dynamic] = rng.choice([6, 7, 9, 12])
    elif rank and rng.random() < 0.02:
        shape[rng.randrange(rank)] = 0
    dtype = rng.choice(DTYPES)

    def one(shape: list[int], dtype: str, dynamic: int | None) -> Input:
        return Input(tuple(shape), dtype, dynamic, rng.choice(layouts), rng.random() < 0.25)

    first = one(shape, dtype, dynamic)
    other_dtype = rng.choice([dtype, rng.choice(DTYPES)])
    if rng.random() < 0.3:
        return [first, one([], other_dtype, None)]
    other = [n if d == dynamic or rng.random() < 0.8 else 1 for d, n in enumerate(shape)]
    return [first, one(other, other_dtype, dynamic)]


def _fields(rng: random.Random, x: torch.Tensor) -> dict[str, object]:
    rank = max(x.ndim, 1)
    d = rng.randrange(-rank, rank)
    extent = max(x.shape[d], 1) if x.ndim else 1
    return {
        "d": d,
        "e": rng.randrange(rank),
        "i": rng.randint(-3, 3),
        "j": rng.randint(0, 2),
        "k": rng.randint(1, 3),
        "c": rng.choice([0, 1, 2, -1, 3, 0.5, -1.25, 0.0]),
        "t": f"torch.{rng.choice(DTYPES)}",
        "p": rng.sample(range(x.ndim), x.ndim),
        "f": rng.choice([f for f in range(1, extent + 1) if extent % f == 0]),
        "b": rng.random() < 0.5,
    }


def _is_modest(value: torch.Tensor) -> bool:
    if value.numel() > LARGEST_VALUE or value.ndim > 5:
        return False
    return not value.is_floating_point() or magnitude(value) <= LARGEST_MAGNITUDE


def misleads(text: str, values: Iterable[torch.Tensor]) -> bool:
    """Eager PyTorch unshuffles an empty tensor without changing its shape, though its own export does change it."""
    return "pixel_unshuffle" in text and not all(value.numel() for value in values)


def magnitude(value: torch.Tensor) -> float:
    """The largest finite one."""
    return float(value.nan_to_num(0, 0, 0).abs().max()) if value.numel() else 0.0


def random_program(seed: int) -> Program:
    rng = random.Random(seed)
    is_dynamic, has_updates = FLAVOURS[seed // BATCH % len(FLAVOURS)]
    views = _lines(VIEWS)
    if not has_updates:
        views += _lines(OVERLAPPING_VIEWS)
    if not (has_updates and is_dynamic):  # Whether these copy depends on the sizes, which export does not follow.
        views += _lines(MAY_BE_VIEWS)
    kinds = {"view": views, "exact": _lines(EXACT), "jump": _lines(JUMPING), "round": _lines(ROUNDING)}
    kinds["update"] = _lines(UPDATES)
    shares = [5, 2, 1, 1, 4] if has_updates else [3, 4, 2, 3, 0]
    layouts = ["dense", "dense", "dense", "reversed"]
    if not has_updates:  # A module that writes through what may be a view refuses an input with gaps.
        layouts.append("spaced")

    program = Program(seed, _random_inputs(rng, is_dynamic, layouts))
    values = {f"x{n}": x for n, x in reversed(list(enumerate(program.tensors())))}
    length = rng.randint(2, 7)
    for _ in range(20 * length):
        (kind,) = rng.choices(list(kinds), shares)
        template = rng.choice(kinds[kind])
        x = list(values)[-1] if rng.random() < 0.85 else rng.choice(list(values))
        y = rng.choice(list(values))
        is_exact = program.inexact.isdisjoint([x, y] if "{y}" in template else [x])
        if not is_exact and kind in ("jump", "update"):
            continue
        if is_dynamic and "weights" in template and x != "x0":
            continue  # The weights' shape would fix the dynamic size more often than not.
        text = template.format(x=x, y=y, **_fields(rng, values[x]))
        try:
            value = eval(text, dict(NAMES), values)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
            continue
        if kind == "update":
            program.lines.append(text)
        elif _is_modest(value) and not misleads(text, [value]) and (value.numel() or rng.random() < 0.1):
            name = f"v{len(program.lines)}"
            program.lines.append(f"{name} = {text}")
            values[name] = value
            if not is_exact or (kind == "round" and value.is_floating_point()):
                program.inexact.add(name)
        if len(program.lines) == length:
            break
    program.results = list(dict.fromkeys([list(values)[-1], rng.choice(list(values)[-length:])]))
    return program
