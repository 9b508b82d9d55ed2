"""Ways to add nodes to a `RandomGraph`, one for each family of ops, with the corners of their attributes."""

import math
import operator

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from support.onnx_graphs import DTYPES, FLOATS, INTEGERS, Rejected

STEPS = []
BYTES = ["int8", "uint8"]
LOWEST = -(2**63)
HIGHEST = 2**63 - 1


def step(function):
    STEPS.append(function)
    return function


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def small(*values):
    """ONNX Runtime takes some integers through floats, and saturates where the standard has them wrap."""
    if any(array.size and abs(array.astype("d")).max() > 100 for x in values for array in x.arrays):
        raise Rejected
    return values[0]


def filled(x):
    """For ops on which ONNX Runtime gives garbage, or crashes, if an operand is empty."""
    if any(not array.size for array in x.arrays):
        raise Rejected
    return x


@step
def exact_function(g):
    op = g.choice(
        ["Abs", "Neg", "Relu", "Identity", "Sign", "Floor", "Ceil", "Round", "Not", "BitwiseNot", "IsNaN", "IsInf"]
    )
    g.add(op, g.operand(exact=op not in ("Abs", "Neg", "Relu", "Identity")))


@step
def smooth_function(g):
    op = g.choice(
        [
            "Tanh",
            "Sigmoid",
            "Erf",
            "Sin",
            "Cos",
            "Atan",
            "Asinh",
            "Softplus",
            "Softsign",
            "Elu",
            "Selu",
            "Celu",
            "Gelu",
            "Mish",
            "Swish",
        ]
    )
    op = g.choice([op, op, "HardSigmoid", "HardSwish", "LeakyRelu"])
    settings = {"alpha": g.maybe(g.choice([0.3, 2.0])), "beta": g.maybe(0.25), "gamma": g.maybe(1.5)}
    g.add(op, g.operand(FLOATS), exact=False, approximate=g.maybe("tanh"), **settings)


@step
def steep_function(g):
    op = g.choice(
        [
            "Exp",
            "Log",
            "Sqrt",
            "Reciprocal",
            "Tan",
            "Asin",
            "Acos",
            "Acosh",
            "Atanh",
            "Sinh",
            "Cosh",
            "Shrink",
            "ThresholdedRelu",
        ]
    )
    g.add(op, g.operand(FLOATS, exact=True), exact=False, alpha=g.maybe(0.5), lambd=g.maybe(1.0), bias=g.maybe(0.5))


@step
def arithmetic(g):
    x = g.operand()
    g.add(g.choice(["Add", "Sub", "Mul"]), *g.sample([x, g.partner(x)], 2))


@step
def division(g):
    x = g.operand(exact=True)
    y = g.partner(x, exact=True)
    op = g.choice(["Div", "Mod", "Pow"])
    if op == "Pow":
        y = g.constant(np.array(g.choice([0, 1, 2, 3, 5, 0.5, -1, -2.5])).astype(g.choice([x.dtype, "f", "int64"])))
        if x.dtype.kind != "f" and (
            y.arrays[0] < 0 or y.arrays[0] % 1 or max(np.abs(a).max(initial=0) for a in x.arrays) > 9
        ):
            raise Rejected
    elif x.dtype.kind != "f":
        small(x, y)
    g.add(op, x, y, exact=False, fmod=g.randint(0, 1))


@step
def comparison(g):
    op = g.choice(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor"])
    x = g.operand(["bool"] if op in ("And", "Or", "Xor") else DTYPES, exact=True)
    g.add(op, x, g.partner(x, exact=True))


@step
def bitwise(g):
    x = g.operand(INTEGERS)
    if g.random() < 0.3:
        count = g.constant(np.array(g.randrange(x.dtype.itemsize * 8 + 3), x.dtype))
        return g.add("BitShift", x, count, direction=g.choice(["LEFT", "RIGHT"]))
    return g.add(g.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), x, g.partner(x))


@step
def variadic(g):
    x = g.operand()
    op = g.choice(["Max", "Min", "Sum", "Mean"])
    g.add(op, x, *(g.partner(x) for _ in range(g.randint(0, 2))), exact=op in ("Max", "Min"))


@step
def choice(g):
    x = g.operand()
    match g.randrange(3):
        case 0:
            g.add("Where", g.partner(x, "bool"), x, g.partner(x))
        case 1:
            g.add("PRelu", x, g.partner(x))
        case 2:
            g.add("Clip", x, min=g.maybe(g.array((), x.dtype), 0.7), max=g.maybe(g.array((), x.dtype), 0.7))


@step
def cast(g):
    x = g.operand(exact=True)
    to = np.dtype(g.choice(DTYPES))
    if g.random() < 0.2:
        return g.add("CastLike", x, g.weights([2], to))
    return g.add("Cast", x, to=code(to))


@step
def reduction(g):
    kind = g.choice(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"])
    x = g.operand(FLOATS if "Log" in kind else DTYPES, exact=kind in ("Prod", "LogSum"))
    if kind not in ("Max", "Min"):
        small(x)
    if kind == "Prod" and max(array.size for array in x.arrays) > 8:
        raise Rejected
    settings = {"axes": g.maybe(g.axes(x.rank), 0.8), "noop_with_empty_axes": g.maybe(1, 0.3)}
    g.add(f"Reduce{kind}", x, exact=kind in ("Max", "Min"), keepdims=g.maybe(0), **settings)


@step
def ordering(g):
    x = g.operand(exact=True, ranks=range(1, 5))
    axis = g.axis(x.rank)
    if g.random() < 0.5:
        return g.add(
            g.choice(["ArgMax", "ArgMin"]), filled(x), axis=axis, keepdims=g.maybe(0), select_last_index=g.maybe(1)
        )
    count = g.randint(0, x.static_shape[axis])
    return g.add("TopK", x, outputs=2, axis=axis, k=count, K=[count], largest=g.maybe(0))


@step
def running_total(g):
    x = small(g.operand(ranks=range(1, 5)))
    axis = np.array(g.axis(x.rank), g.choice(["int32", "int64"]))
    g.add("CumSum", x, exact=False, axis=axis, exclusive=g.maybe(1), reverse=g.maybe(1))


@step
def softmax(g):
    op = g.choice(["Softmax", "LogSoftmax", "Hardmax"])
    x = g.operand(FLOATS, range(1, 5), exact=op == "Hardmax")
    g.add(op, x, exact=False, axis=g.maybe(g.axis(x.rank), 0.7))


@step
def reorder(g):
    x = g.operand()
    match g.randrange(5):
        case 0:
            g.add("Transpose", x, perm=g.maybe(g.sample(range(x.rank), x.rank), 0.8))
        case 1:
            g.add("Flatten", x, axis=g.maybe(g.randint(-x.rank * (g.opset >= 11), x.rank), 0.8))
        case 2:
            units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
            g.add("Squeeze", x, axes=g.maybe(g.sample(units, g.randint(0, len(units))), 0.7))
        case 3:
            count = g.randint(1, 2)
            g.add("Unsqueeze", x, axes=g.sample(range(-(x.rank + count) * (g.opset >= 11), x.rank + count), count))
        case 4:
            g.add("Tile", x, repeats=g.choices([0, 1, 1, 1, 2, 2, 3], k=x.rank))


@step
def reshape(g):
    x = g.operand()
    shape = g.choices([0, 0, 1, 2, 3, *x.static_shape], k=g.randint(0, 3))
    shape.insert(g.randint(0, len(shape)), -1)
    shape = g.choice([shape, shape, [], x.static_shape[::-1]])
    g.add("Reshape", x, shape=shape, allowzero=None if -1 in shape else g.maybe(1))


def computed_sizes(g, x, count):
    """A vector of sizes from the shape of `x`, worked out as exporters do."""
    sizes = g.add("Gather", g.add("Shape", x), g.constant(np.array([g.axis(x.rank) for _ in range(count)], "int64")))
    if g.random() < 0.4:
        operand = g.constant(np.array(g.choices([1, 1, 2, 3], k=count), "int64"))
        sizes = g.add(g.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min"]), sizes, operand)
    return sizes


@step
def from_sizes(g):
    x = g.operand(ranks=range(1, 4))
    sizes = computed_sizes(g, g.choice([x, x, g.operand(ranks=range(1, 4))]), g.randint(1, 2))
    count = sizes.shape[0]
    match g.randrange(7):
        case 0 | 1:
            g.add("Reshape", x, g.add("Concat", *g.sample([sizes, g.constant([-1])], 2), axis=0))
        case 2:
            g.add("Expand", g.choice([x, g.partner(x)]), sizes)
        case 3:
            g.add("ConstantOfShape", sizes, value=g.maybe(numpy_helper.from_array(g.array([1], g.choice(DTYPES)))))
        case 4:
            ends = g.sample([sizes, g.constant(g.choices([0, 1, -1, HIGHEST], k=count))], 2)
            g.add("Slice", x, *ends, steps=g.maybe(g.choices([1, 2, -1], k=count)))
        case 5:
            bounds = g.sample([g.add("Gather", sizes, g.constant(0)), g.constant(g.randint(-2, 5))], 2)
            g.add("Range", *bounds, g.constant(g.choice([1, 2, -1, -3])))
        case 6:
            g.add(g.choice(["Shape", "Size"]), x, start=g.maybe(g.randint(-5, 5)), end=g.maybe(g.randint(-5, 5)))


@step
def slice_(g):
    x = g.operand(ranks=range(1, 5))
    axes = g.axes(x.rank, 1)
    bounds = [*range(-6, 7), 100, -100, 2**31 - 1, -(2**31), 2**31, LOWEST, LOWEST + 1, HIGHEST, HIGHEST]
    starts, ends = (g.choices(bounds, k=len(axes)) for _ in range(2))
    steps = g.choices([1, 1, 1, 2, 3, -1, -1, -2, 2**40, -(2**40)], k=len(axes))
    g.add("Slice", x, starts=starts, ends=ends, axes=g.maybe(axes, 0.8), steps=g.maybe(steps, 0.7))


@step
def join_or_split(g):
    x = g.operand(ranks=range(1, 5))
    axis = g.axis(x.rank)
    if g.random() < 0.5:
        shape = list(x.static_shape)
        shape[axis] = g.randint(0, 3)
        parts = g.choices([x, x, g.weights(shape, x.dtype)], k=g.randint(1, 3))
        return g.add("Concat", *parts, *[filled(x)] * any(part is not x for part in parts), axis=axis)
    first = g.randint(0, x.shape[axis])
    count = g.randint(1, 3)
    if g.random() < 0.5:
        return g.add("Split", x, outputs=2, axis=axis, split=[first, x.shape[axis] - first])
    return g.add("Split", x, outputs=count, axis=axis, num_outputs=count)


@step
def pad(g):
    x = g.operand(ranks=range(1, 5))
    axes = g.maybe(g.axes(x.rank, 1)) if g.opset >= 18 else None
    mode = g.choice(["constant", "edge", "reflect", *["wrap"] * (g.opset >= 19)])
    pads = g.choices([0, 0, 0, 1, 2, 3, -1], k=2 * len(axes or x.shape))
    g.add("Pad", x, pads=pads, mode=mode, axes=axes, value=g.maybe(1.5), constant_value=g.maybe(g.array((), x.dtype)))


def indices_into(g, extent, shape):
    return g.numbers.integers(-extent * (g.opset >= 11), max(extent, 1), shape).astype(g.choice(["int64", "int32"]))


@step
def gather(g):
    x = g.operand(ranks=range(1, 4))
    axis = g.axis(x.rank)
    extents = x.static_shape
    match g.randrange(3):
        case 0:
            indices = indices_into(g, extents[axis], g.choices([0, 1, 2, 3], k=g.randint(0, 2)))
            g.add("Gather", x, indices=indices, axis=axis)
        case 1:
            shape = [g.randint(min(extent, 1), extent) for extent in extents]
            g.add("GatherElements", x, indices=indices_into(g, extents[axis], shape), axis=axis)
        case 2:
            batch = g.randrange(x.rank) if g.opset >= 12 else 0
            shape = [*extents[:batch], *g.choices([1, 3], k=g.randint(0, 2))]
            columns = [indices_into(g, extent, shape) for extent in extents[batch : g.randint(batch + 1, x.rank)]]
            g.add("GatherND", filled(x), indices=np.stack(columns, -1).astype("int64"), batch_dims=batch)


@step
def scatter(g):
    x = small(g.operand(ranks=range(1, 4)))
    axis = g.axis(x.rank)
    extents = x.static_shape
    how = g.choice([None, "add", "mul", *["max", "min"] * (g.opset >= 18)])
    if g.random() < 0.5:
        shape = [g.randint(min(extent, 1), extent) for extent in extents]
        operands = g.constant(indices_into(g, extents[axis], shape), True), g.weights(shape, x.dtype)
        return g.add(
            "Scatter" if g.opset < 11 else "ScatterElements", x, *operands, axis=axis, reduction=how, exact=False
        )
    depth = g.randint(1, x.rank)
    indices = np.stack([indices_into(g, extent, [2]) for extent in extents[:depth]], -1).astype("int64")
    updates = g.weights([2, *extents[depth:]], x.dtype)
    return g.add("ScatterND", x, g.constant(indices, True), updates, reduction=how, exact=False)


@step
def selection(g):
    x = g.operand(exact=True, ranks=range(1, 5))  # For NonZero of a scalar, ONNX Runtime departs from the standard.
    match g.randrange(3):
        case 0:
            g.add("NonZero", x)
        case 1:
            g.add("Compress", x, g.weights([g.randint(0, 5)], "bool"), axis=g.maybe(g.axis(x.rank)))
        case 2:
            g.add("Unique", filled(x), outputs=4, axis=g.maybe(g.axis(x.rank)), sorted=g.maybe(0))


@step
def pattern(g):
    match g.randrange(6):
        case 0:
            g.add(
                "Trilu", g.operand(ranks=range(2, 5)), k=g.maybe(np.array(g.choice([-9, -1, 1, 2]))), upper=g.maybe(0)
            )
        case 1:
            g.add("EyeLike", g.operand(ranks=[2]), k=g.maybe(g.randint(-3, 3)), dtype=g.maybe(code(g.choice(DTYPES))))
        case 2:
            x = g.operand(["int64", "int32", "float32"], range(3), exact=True)
            depth = np.array(g.choice([4, [7]]), g.choice([x.dtype, "int64"]))
            g.add("OneHot", x, depth=depth, values=g.array([2], g.choice(DTYPES)), axis=g.maybe(g.axis(x.rank + 1)))
        case 3:
            x = g.operand(ranks=range(2, 5))
            time = g.randint(0, 1)
            lengths = g.numbers.integers(0, x.static_shape[time] + 1, x.shape[1 - time])
            g.add("ReverseSequence", x, sequence_lens=lengths, time_axis=time, batch_axis=1 - time)
        case 4:
            op = g.choice(["DepthToSpace", "SpaceToDepth"])
            g.add(op, g.operand(ranks=[4]), blocksize=g.randint(1, 2), mode=g.maybe("CRD"))
        case 5:
            dtype = g.choice(["float32", "float64", "int32", "int16"])
            bounds = [g.choice([-3, 0, 0.1, 1]), g.choice([-4, 0.7, 1, 2.5, 7]), g.choice([1, 2, -1, 0.1, 0.3])]
            g.add("Range", *(g.constant(np.array(bound).astype(dtype), True) for bound in bounds), exact=False)


@step
def product(g):
    x = g.operand([*FLOATS, "int32", "int64"], range(1, 5))
    depth = x.shape[-1]
    width = g.choice([1, 3, 20])
    match g.randrange(4):
        case 0:
            g.add(
                "MatMul", x, g.weights(g.choice([[depth], [depth, width], [2, 1, depth, width]]), x.dtype), exact=False
            )
        case 1:
            g.add("MatMul", g.weights(g.choice([[x.shape[-min(x.rank, 2)]]]), x.dtype), x, exact=False)
        case 2:
            x = g.operand(FLOATS, [2])
            turns_a, turns_b = g.randint(0, 1), g.randint(0, 1)
            b = g.weights([x.shape[1 - turns_a], width][:: 1 - 2 * turns_b], x.dtype)
            c = g.maybe(g.weights(g.choice([[], [1], [width], [1, width]]), x.dtype), 0.8)
            scales = {"alpha": g.maybe(g.choice([0.5, 0.0])), "beta": g.maybe(g.choice([-2.0, 0.0]))}
            g.add("Gemm", x, b, c, exact=False, transA=turns_a, transB=turns_b, **scales)
        case 3:
            terms = ["".join(g.sample("aBcd", x.rank)) for _ in range(g.randint(1, 2))]
            terms = [g.choice([term, terms[0], "..." + terms[0][1:]]) for term in terms]
            result = "..." * any("." in term for term in terms) + "".join(g.sample(terms[0][-1], g.randint(0, 1)))
            equation = ",".join(terms) + g.choice(["", f" -> {result}"])
            g.add("Einsum", *[small(filled(x))] * len(terms), exact=False, equation=equation)


def window_settings(g, count):
    sizes = g.choices([1, 2, 3, 3], k=count)
    settings = {"kernel_shape": sizes, "strides": g.maybe(g.choices([1, 2, 3], k=count))}
    if g.random() < 0.3:
        return settings | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = [g.randrange(size) for size in sizes * 2]
    return settings | {"pads": g.maybe(pads), "dilations": g.maybe(g.choices([1, 2], k=count))}


def image(g, dtypes=FLOATS, counts=(1, 2, 2, 3), exact=False):
    """An operand whose channels are static, and which is not empty but for its batch."""
    x = g.operand(dtypes, [2 + count for count in counts], exact)
    if any(array.shape[1] != x.shape[1] or 0 in array.shape[1:] for array in x.arrays):
        raise Rejected
    return x


@step
def convolution(g):
    x = image(g)
    settings = window_settings(g, x.rank - 2)
    channels = x.shape[1]
    width = g.choice([1, 2, 5])
    groups = g.choice([n for n in range(1, channels + 1) if channels % n == 0])
    bias = g.maybe(g.weights([groups * width], x.dtype))
    if g.random() < 0.5:
        weights = g.weights([groups * width, channels // groups, *settings["kernel_shape"]], x.dtype)
        return g.add("Conv", x, weights, bias, exact=False, group=groups, **settings)
    weights = g.weights([channels, width, *settings["kernel_shape"]], x.dtype)
    strides = settings["strides"] or [1] * (x.rank - 2)
    if "SAME" in settings.get("auto_pad", "") and any(map(operator.lt, settings["kernel_shape"], strides)):
        raise Rejected  # ONNX Runtime's result is shorter than the standard's.
    settings["output_padding"] = g.maybe([g.randrange(stride) for stride in strides])
    if x.static_shape[2:] == list(x.shape[2:]):
        wanted = [extent * stride + g.randint(-1, 1) for extent, stride in zip(x.shape[2:], strides, strict=True)]
        settings["output_shape"] = g.maybe(wanted, 0.3)
    return g.add("ConvTranspose", x, weights, bias, exact=False, group=groups, **settings)


@step
def pool(g):
    op = g.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global"])
    x = image(g, [*FLOATS, *BYTES], exact=op == "MaxPool")
    if op == "Global":
        return g.add(f"Global{g.choice(['Max', 'Average', 'Lp'])}Pool", x, exact=False, p=g.maybe(3))
    settings = window_settings(g, x.rank - 2) | {"ceil_mode": g.maybe(1), "count_include_pad": g.maybe(1)}
    spans = [(size - 1) * 2 ** bool(settings.get("dilations")) + 1 for size in settings["kernel_shape"]]
    if any(extent < span for array in x.arrays for extent, span in zip(array.shape[2:], spans, strict=True)):
        raise Rejected  # ONNX Runtime makes up a window where none fits.
    outputs = g.randint(1, 2) if op == "MaxPool" else 1
    return g.add(op, x, exact=op == "MaxPool", outputs=outputs, storage_order=g.maybe(1), p=g.maybe(3), **settings)


@step
def normalisation(g):
    x = image(g, exact=True, counts=(0, 1, 2))
    axis = g.axis(x.rank)
    scale, bias, mean = (g.weights([x.shape[1]], x.dtype) for _ in range(3))
    own = g.weights(x.static_shape[axis:], x.dtype)
    epsilon = g.choice([0.01, 0.5])
    match g.randrange(7):
        case 0:
            variance = g.constant(abs(g.array([x.shape[1]], x.dtype)))
            g.add("BatchNormalization", x, scale, bias, mean, variance, exact=False, epsilon=epsilon)
        case 1:
            g.add("InstanceNormalization", x, scale, bias, exact=False, epsilon=epsilon)
        case 2:
            g.add("LayerNormalization", x, own, g.maybe(own), exact=False, outputs=3, axis=axis, epsilon=epsilon)
        case 3:
            g.add("RMSNormalization", x, own, exact=False, axis=axis, epsilon=epsilon)
        case 4:
            g.add("LpNormalization", x, exact=False, axis=axis, p=g.maybe(1))
        case 5:
            g.add(
                "LRN",
                x,
                exact=False,
                size=g.choice([1, 3, 5]),
                alpha=g.maybe(0.5),
                beta=g.maybe(0.5),
                bias=g.maybe(2.0),
            )
        case 6:
            g.add(
                "GroupNormalization",
                x,
                scale,
                bias,
                exact=False,
                epsilon=epsilon,
                num_groups=g.choice([1, 2, x.shape[1]]),
            )


@step
def resize(g):
    mode = g.choice(["nearest", "nearest", "linear", "cubic"])
    x = image(g, [*FLOATS, "uint8", "int32"] if mode == "nearest" else ["float32"], [2])
    scales = np.array([1, 1, *g.choices([0.35, 0.5, 0.6, 0.7, 1, 1.1, 1.5, 5 / 3, 2, 3], k=2)], "f")
    if g.opset < 11:
        return g.add("Upsample" if g.opset < 10 else "Resize", x, exact=mode == "nearest", scales=scales, mode=mode)
    coordinates = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
    coordinates += ["tf_half_pixel_for_nn"] * (g.opset < 13) + ["half_pixel_symmetric"] * (g.opset >= 19)
    settings = {
        "coordinate_transformation_mode": g.choice(coordinates),
        "nearest_mode": g.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "cubic_coeff_a": g.maybe(-0.5),
        "exclude_outside": g.maybe(1, 0.2),
        "antialias": g.maybe(1, 0.3),
        "extrapolation_value": g.maybe(7.0),
        "roi": np.array([0, 0, *g.choices([0, 0.25, -0.3], k=2), 1, 1, *g.choices([1, 0.6, 1.2], k=2)], "f"),
        "scales": scales,
    }
    if g.random() < 0.5:
        settings["scales"] = np.zeros(0, "f") if g.opset < 13 else None
        settings["sizes"] = [*x.shape[:2], g.randint(1, 14), g.randint(1, 14)]
        if g.opset >= 18:
            policy = g.choice(["stretch", "not_larger", "not_smaller"])
            settings |= {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "sizes": settings["sizes"][2:]}
            settings["roi"] = settings["roi"][[2, 3, 6, 7]]
        elif x.static_shape[0] != x.shape[0]:
            raise Rejected
    y = g.add("Resize", x, exact=mode == "nearest", mode=mode, **settings)
    keeps_an_axis = any(a.shape[n] == b.shape[n] for a, b in zip(x.arrays, y.arrays, strict=True) for n in (2, 3))
    if keeps_an_axis and settings["coordinate_transformation_mode"] == "tf_crop_and_resize":
        g.drop(y)  # ONNX Runtime forgets to crop it.
    return y


@step
def sampling(g):
    x = image(g, ["float32"], [2])
    if g.random() < 0.5:
        grid = g.constant(g.array([x.shape[0], 3, 2, 2], "f") / 2 + 0.003)
        mode = g.choice(["nearest", *("bi" * (g.opset < 20) + name for name in ("linear", "cubic"))])
        padding = g.choice(["zeros", "border", "reflection"])
        return g.add("GridSample", x, grid, exact=False, mode=mode, padding_mode=padding, align_corners=g.maybe(1))
    corner = g.array([3, 2], "f") + 1.01
    boxes = g.constant(np.concatenate([corner, corner + abs(g.array([3, 2], "f"))], 1), True)
    settings = {"output_height": 2, "sampling_ratio": g.maybe(2), "spatial_scale": g.maybe(0.5), "mode": g.maybe("max")}
    settings["coordinate_transformation_mode"] = g.maybe("output_half_pixel")
    return g.add("RoiAlign", x, boxes, g.constant(np.zeros(3, "int64")), exact=False, **settings)


@step
def quantisation(g):
    quantises = g.random() < 0.5
    x = g.operand(FLOATS if quantises else [*BYTES, "int16", "int32"], exact=True)
    if quantises and g.random() < 0.3:
        return g.add("DynamicQuantizeLinear", x, outputs=3)
    axis = g.maybe(g.axis(x.rank)) if x.rank and g.opset >= 13 else None
    block = g.maybe(2) if axis is not None and g.opset >= 21 else None
    shape = [] if axis is None else [x.shape[axis]]
    if block:
        shape = list(x.shape)
        shape[axis] = math.ceil(shape[axis] / block)
    scale = g.numbers.choice([2**-6, 0.25, 2], shape).astype(x.dtype if quantises else g.choice(["f", "e"]))
    zero = g.weights(shape, g.choice([*BYTES, "int16", "uint16"]) if quantises else x.dtype)
    op = "QuantizeLinear" if quantises else "DequantizeLinear"
    return g.add(
        op, x, g.constant(scale, True), g.maybe(zero) if x.dtype != "int32" else None, axis=axis, block_size=block
    )


@step
def integer_product(g):
    if g.random() < 0.5:
        x = filled(g.operand(BYTES, range(1, 4)))
        weights = g.constant(g.numbers.integers(0, 60, [x.shape[-1], 5]).astype(g.choice(BYTES)))
        zeros = g.maybe(g.weights([], x.dtype)), g.maybe(g.weights(g.choice([[], [5]]), weights.dtype))
        return g.add("MatMulInteger", x, weights, *zeros)
    x = image(g, BYTES)
    settings = window_settings(g, x.rank - 2)
    weights = g.weights([3, x.shape[1], *settings["kernel_shape"]], x.dtype)
    return g.add(
        "ConvInteger", x, weights, g.maybe(g.weights([], x.dtype)), g.maybe(g.weights([], x.dtype)), **settings
    )


@step
def quantised_product(g):
    """Scales that are powers of two leave nothing to round but the result."""
    x = filled(g.choice([g.operand(BYTES, [2, 3]), image(g, BYTES)]))
    settings = window_settings(g, x.rank - 2) if x.rank > 2 and g.random() < 0.7 else {}
    shape = [3, x.shape[1], *settings["kernel_shape"]] if settings else [x.shape[-1], 3]
    weights = g.constant(g.numbers.integers(0, 9, shape).astype(g.choice(BYTES)))
    scales = [g.constant(g.numbers.choice(np.float32([0.25, 0.5, 2]), each)) for each in ([], g.choice([[], [3]]), [])]
    zeros = [g.weights([], dtype) for dtype in (x.dtype, weights.dtype, x.dtype)]
    operands = x, scales[0], zeros[0], weights, scales[1], zeros[1], scales[2], zeros[2]
    g.add("QLinearConv" if settings else "QLinearMatMul", *operands, B=g.maybe(np.int32([-5, 0, 70])), **settings)


@step
def recurrence(g):
    x = filled(g.operand(["float32"], [3]))
    op, gates, states = g.choice([("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
    direction = g.choice(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    weights = [g.constant(g.array([ways, 2 * gates, width], "f") / 8) for width in (x.shape[2], 2)]
    settings = {
        "B": g.maybe(g.array([ways, 4 * gates], "f") / 4),
        "sequence_lens": g.maybe(g.numbers.integers(0, x.static_shape[0] + 1, x.shape[1]).astype("int32")),
        "initial_h": g.maybe(g.array([ways, x.shape[1], 2], "f")),
        "initial_c": g.maybe(g.array([ways, x.shape[1], 2], "f")),
        "P": g.maybe(g.array([ways, 6], "f") / 4),
        "clip": g.maybe(0.8),
        "linear_before_reset": g.maybe(1),
        "input_forget": g.maybe(1),
    }
    g.add(op, x, *weights, exact=False, outputs=1 + states, hidden_size=2, direction=direction, **settings)


@step
def spectrum(g):
    x = filled(g.operand(["float32", "float64"], [2]))
    length = g.randint(1, 6)
    if g.random() < 0.5:
        window = g.maybe(g.array([length], x.dtype))
        settings = {"frame_step": np.array(g.randint(1, 3)), "window": window, "onesided": g.maybe(0)}
        return g.add("STFT", x, exact=False, frame_length=np.array(length), **settings)
    signal = g.add("Unsqueeze", x, axes=[2])
    settings = {"dft_length": g.maybe(np.array(length)), g.choice(["inverse", "onesided"]): g.maybe(1)}
    return g.add("DFT", signal, exact=False, axis=np.array(1), **settings)


@step
def suppression(g):
    boxes = g.weights([2, 9, 4], "f")
    settings = {
        "max_output_boxes_per_class": g.maybe([g.choice([0, 2, HIGHEST])], 0.9),
        "iou_threshold": g.maybe(np.float32([g.choice([0.21, 0.77])])),
        "score_threshold": g.maybe(np.float32([0.5])),
    }
    scores = g.constant(g.numbers.permutation(36).reshape(2, 2, 9).astype("f") / 4 - 2, True)
    centred = g.maybe(1)
    g.add("NonMaxSuppression", g.add("Abs", boxes) if centred else boxes, scores, center_point_box=centred, **settings)


@step
def composite(g):
    x = filled(image(g, ["float32"], [2], exact=True))
    match g.randrange(6):
        case 0:
            g.add("CenterCropPad", x, shape=g.choices([1, 2, 5, 8], k=2), axes=g.sample(range(-4, 0), 2))
        case 1:
            shape = g.constant([2, 1, g.randint(2, 4), 3])
            g.add("AffineGrid", g.weights([2, 2, 3], "f"), shape, exact=False, align_corners=g.maybe(1))
        case 2:
            op = g.choice(["HannWindow", "HammingWindow", "BlackmanWindow"])
            g.add(op, exact=False, size=np.array(g.randint(2, 9)), periodic=g.maybe(0))
        case 3:
            mask = g.maybe(g.weights([x.shape[2]] * 2, g.choice(["f", "bool"])))
            g.add("Attention", x, x, x, mask, exact=False, is_causal=g.maybe(1), scale=0.1, softcap=g.maybe(2.0))
        case 4 if min(x.static_shape[2:]) > 1:
            settings = {"kernel_shape": [2, 2], "strides": [2, 2]}
            g.add("MaxUnpool", *g.add("MaxPool", x, outputs=2, **settings), **settings)
        case 5:
            columns = g.weights([2, 8, g.choice([6, 9, 9, 12])], "f")
            settings = {"pads": g.maybe([1, 0, 0, 0]), "strides": g.maybe([1, 2]), "dilations": g.maybe([2, 1])}
            g.add("Col2Im", columns, exact=False, image_shape=[4, 4], block_shape=[2, 2], **settings)


def declared(x, name, shape=None):
    dimensions = ", ".join(["?"] * x.rank if shape is None else map(str, shape))
    return f"{onnx.TensorProto.DataType.Name(code(x.dtype)).lower()}{f'[{dimensions}]' * bool(dimensions)} {name}"


@step
def branch(g):
    x = g.operand(["float32", "int64"], range(1, 4))
    condition = g.add("Greater", g.add("Cast", computed_sizes(g, x, 1), to=1), g.constant(np.float32(2)))
    bodies = [f"{op}({x.name})" for op in ("Neg", "Abs", "Transpose")] + [f"Concat<axis = 0>({x.name}, {x.name})"]
    names = g.name(), g.name()
    sides = [onnx.parser.parse_graph(f"side () => ({declared(x, y)}) {{ {y} = {g.choice(bodies)} }}") for y in names]
    g.add("If", g.choice([condition, g.input([], "bool")]), reads=[x], then_branch=sides[0], else_branch=sides[1])


@step
def loop(g):
    x = g.operand(["float32", "int64"], range(1, 3))
    limit = g.constant(np.float32(g.choice([2, 20, 1000])))
    p = g.name()
    counter = g.choice(["", "[1]"])
    update = g.choice([f"Add({p}old, {p}old)", f"Concat<axis = 0>({p}old, {x.name})", f"Transpose({p}old)"])
    test = f"{p}size = Size({p}new) {p}real = Cast<to = 1>({p}size) {p}more = Less({p}real, {limit.name})"
    body = onnx.parser.parse_graph(f"""
        turn (int64{counter} {p}i, bool {p}go, {declared(x, p + "old")})
          => (bool {p}more, {declared(x, p + "new")}, int64{counter} {p}row) {{
            {p}new = {update}
            {p}row = Identity({p}i)
            {g.choice([test, f"{p}more = Identity({p}go)"])} }}""")
    count = g.constant(g.randint(0, 4), True)
    g.add("Loop", count, g.maybe(g.constant(g.random() < 0.9, True), 0.7), x, outputs=2, reads=[x, limit], body=body)


@step
def scan(g):
    x = filled(g.operand(["float32", "int64"], [1, 2]))
    p = g.name()
    old, row, new, shown = (declared(x, p + name, ["?"] * (x.rank - 1)) for name in ("old", "row", "new", "shown"))
    text = f"turn ({old}, {row}) => ({new}, {shown}) {{ {p}new = Add({p}old, {p}row) {p}shown = Neg({p}old) }}"
    axis = g.axis(x.rank)
    settings = {"scan_input_axes": [axis], "scan_output_axes": g.maybe([g.axis(x.rank)])}
    settings |= {"scan_input_directions": g.maybe([1]), "scan_output_directions": g.maybe([1])}
    first = g.add("Gather", x, g.constant(0), axis=axis)
    g.add("Scan", first, x, outputs=2, body=onnx.parser.parse_graph(text), num_scan_inputs=1, **settings)
