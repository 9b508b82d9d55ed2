"""The probabilities of classes, from those within each pair: the second method of Wu, Lin and Weng (2004).

It minimises p'Qp, one coordinate at a time. It stops as early as libsvm does, since that shows in the third digit.
"""

from tilecast.ir.expr import ZERO, Expr, reduction
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import loop, scan
from tilecast.ops.core import elementwise, full
from tilecast.ops.reductions import reduce

MOST_SWEEPS = 100
TOLERANCE = 0.005  # Divided by the number of classes.


def coupled_probabilities(chances: Tensor) -> Tensor:
    """`chances[i, j, row]` is that of class i against class j, and 0 where they are one. Returns [classes, rows]."""
    classes, _, rows = chances.shape
    losses = reduce("sum", elementwise(lambda v: v * v, chances), [0])
    q = compute(chances.shape, lambda i, j, n: select(i.eq(j), losses[i, n], -chances[i, j, n] * chances[j, i, n]))

    def assessed(p: Tensor) -> list[Tensor]:
        """With Qp, p'Qp, and the rows that have yet to converge."""
        qp = compute(p.shape, lambda i, n: reduction.reduce("sum", [classes], lambda j: q[i, j, n] * p[j, n]))
        pqp = reduce("sum", elementwise(Expr.__mul__, p, qp), [0])
        error = reduce("max", elementwise(lambda a, b: abs(a - b), qp, pqp), [0])
        return [p, qp, pqp, elementwise(lambda v: v >= TOLERANCE / classes.value, error)]

    def sweep(count: Expr, p: Tensor, qp: Tensor, pqp: Tensor, is_open: Tensor) -> list[Expr | Tensor]:
        def along(i: Expr, p: Tensor, qp: Tensor, pqp: Tensor) -> list[Tensor]:
            move = compute([rows], lambda n: select(is_open[n], (pqp[n] - qp[i, n]) / q[i, i, n], 0))
            shrink = elementwise(lambda v: 1 / (1 + v), move)

            def objective(n: Expr) -> Expr:
                return (pqp[n] + move[n] * (move[n] * q[i, i, n] + 2 * qp[i, n])) * shrink[n] * shrink[n]

            return [
                compute(p.shape, lambda j, n: (p[j, n] + select(j.eq(i), move[n], 0)) * shrink[n]),
                compute(p.shape, lambda j, n: (qp[j, n] + move[n] * q[i, j, n]) * shrink[n]),
                compute([rows], objective),
            ]

        return [count + 1, *assessed(scan(classes, [p, qp, pqp], along)[0])]

    def goes_on(count: Expr, *state: Tensor) -> Expr:
        return (count < MOST_SWEEPS) & reduce("max", state[-1])[()]

    probabilities: Tensor = loop([ZERO, *assessed(full([classes, rows], 1 / classes.value, q.dtype))], goes_on, sweep)[
        1
    ]
    return probabilities
