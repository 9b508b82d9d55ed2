"""Walking and rebuilding expressions. Nothing here recurses, so depth is no concern."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilecast.ir.expr import FALSE, TRUE, VARIABLES, Expr, Size, as_index, const, index, intern, scalar
from tilecast.support.dtypes import INDEX

# Stands in for every dynamic dimension wherever a heuristic needs a number.
TYPICAL_SIZE = 128
# And for what has no bound but would then come to next to nothing, such as the frames of 128 samples.
TYPICAL_COUNT = 16
_FEWEST_TYPICAL = 4

_READS = ("element", "load")


def postorder[Node](roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Every node of a DAG once, each after its children."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterable[Node]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for child in pending:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            stack.pop()
            if parent is not None:
                ordered.append(parent)
    return ordered


def walk(*roots: Expr) -> list[Expr]:
    return postorder(roots, lambda node: () if node.op in VARIABLES else node.args)


def find(root: Expr, op: str) -> list[Expr]:
    """The subexpressions with this op, inner ones first."""
    nodes = _towards_reads(root) if op in _READS else walk(root)
    return [node for node in nodes if node.op == op]


def _towards_reads(root: Expr) -> list[Expr]:
    """Like `walk`, but it leaves out what reads no memory, such as the long formula of a size."""
    return postorder([root], lambda node: [arg for arg in node.args if arg.reads_memory and node.op not in VARIABLES])


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node` with other operands, normalised afresh."""
    match node.op:
        case "poly":
            return index.with_factors(node, args)
        case "select":
            return scalar.select(*args)
        case "cast":
            return scalar.cast(args[0], node.dtype)
        case "element":
            return node.tensor.element(args[:-1], args[-1])
        case "load" if args[-1] is FALSE:
            return const(0, node.dtype)
        case op if op in scalar.OPERATIONS and op != "bitcast":
            return scalar.apply(op, *args)
    return intern(node.op, node.dtype, tuple(args), node.attr)


def rebuilt(node: Expr, done: Mapping[Expr, Expr]) -> Expr:
    """`node` with those of its operands replaced that are in `done`."""
    args = tuple(map(done.get, node.args, node.args))
    return node if args == node.args or node.op in VARIABLES else rebuild(node, args)


def transform(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every subexpression, from the leaves up."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        done[node] = rule(rebuilt(node, done))
    return done[root]


def substitute(root: Expr, replacements: Mapping[Expr, Size]) -> Expr:
    """Replace free variables, or whole subexpressions, all at once."""
    done = {old: as_index(new) for old, new in replacements.items()}
    if all(old is new for old, new in done.items()):
        return root
    # Where only free variables are replaced, whatever lacks them can be left unvisited.
    variables = frozenset(done) if all(old.op in VARIABLES for old in done) else None

    def affected(node: Expr) -> Iterable[Expr]:
        if node in done or node.op in VARIABLES:
            return ()
        return node.args if variables is None else [arg for arg in node.args if not variables.isdisjoint(arg.free)]

    for node in postorder([root], affected):
        if node not in done:
            done[node] = rebuilt(node, done)
    return done[root]


def masked(root: Expr, mask: Expr, depending_on: Expr | None = None) -> Expr:
    """`root`, reading no memory where `mask` fails. Only reads that depend on the given variable are changed."""
    if mask is TRUE:
        return root
    done: dict[Expr, Expr] = {}
    for node in _towards_reads(root):
        new = rebuilt(node, done)
        if new.op in _READS and (depending_on is None or depending_on in new.free):
            new = rebuild(new, (*new.args[:-1], new.args[-1] & mask))
        done[node] = new
    return done[root]


def cost(root: Expr) -> int:
    """Roughly how many vector instructions one evaluation takes, leaving out loads and addresses."""
    nodes = postorder([root], lambda node: () if node.op in ("element", "load", *VARIABLES) else node.args)
    return sum(scalar.OPERATIONS[node.op].cost for node in nodes if node.op in scalar.OPERATIONS)


def estimate(size: Size) -> int:
    """A size's value for typical dynamic dimensions."""
    return _estimate(as_index(size))


@index.remembered
def _estimate(size: Expr) -> int:
    if size.op in ("poly", "floordiv", "mod", "min", "max", "select"):
        typical = rebuild(size, [const(_estimate(x)) if x.dtype is INDEX else _when_typical(x) for x in size.args])
    else:
        typical = _when_typical(size)
    if typical.value is None:
        return TYPICAL_SIZE
    is_count = size.op in ("floordiv", "max") and size.high == math.inf
    return TYPICAL_COUNT if is_count and typical.value < _FEWEST_TYPICAL else int(typical.value)


def _when_typical(value: Expr) -> Expr:
    return substitute(value, {v: int(min(max(TYPICAL_SIZE, v.low), v.high)) for v in value.free})
