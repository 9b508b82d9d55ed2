"""The expression language, and the graph and kernel IRs that are written in it."""

# Expr's operators and the constructors behind them refer to each other; this order resolves that.
from tilecast.ir import expr as expr
