"""Write a small image classifier with random weights: `python examples/make_model.py FOLDER`.

Two convolutions cut an image into tokens, and a transformer block mixes them. Beside the model go an input, and
the result that ONNX's reference evaluator gives for it.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
classifier (float[batch, 3, 64, 64] image) => (float[batch, 10] probabilities)
<int64[3] to_tokens = {0, 128, 256}, int64[4] to_heads = {0, 256, 4, 32}, int64[3] from_heads = {0, 256, 128},
 int64[1] token_axis = {1}, float scale = {0.177}>
{
    edges = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem_weight)
    active = Relu(edges)
    features = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(active, token_weight)
    flat = Reshape(features, to_tokens)
    tokens = Transpose<perm = [0, 2, 1]>(flat)

    normed = LayerNormalization(tokens, norm_weight)
    projected = MatMul(normed, attention_weight)
    query, key, value = Split<axis = 2, num_outputs = 3>(projected)
    query_heads = Reshape(query, to_heads)
    key_heads = Reshape(key, to_heads)
    value_heads = Reshape(value, to_heads)
    q = Transpose<perm = [0, 2, 1, 3]>(query_heads)
    k = Transpose<perm = [0, 2, 3, 1]>(key_heads)
    v = Transpose<perm = [0, 2, 1, 3]>(value_heads)
    dots = MatMul(q, k)
    scores = Mul(dots, scale)
    shares = Softmax(scores)
    attended = MatMul(shares, v)
    by_token = Transpose<perm = [0, 2, 1, 3]>(attended)
    mixed = Reshape(by_token, from_heads)

    wide = MatMul(mixed, up_weight)
    gated = Gelu(wide)
    narrow = MatMul(gated, down_weight)
    residual = Add(tokens, narrow)
    pooled = ReduceMean<keepdims = 0>(residual, token_axis)
    logits = MatMul(pooled, class_weight)
    probabilities = Softmax(logits)
}
"""
# Each weight's shape, and how many of its elements meet in one sum.
WEIGHTS = {
    "stem_weight": ((32, 3, 3, 3), 27),
    "token_weight": ((128, 32, 3, 3), 288),
    "norm_weight": ((128,), 1),
    "attention_weight": ((128, 384), 128),
    "up_weight": ((128, 512), 128),
    "down_weight": ((512, 128), 512),
    "class_weight": ((128, 10), 128),
}


def main(folder):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    for name, (shape, terms) in WEIGHTS.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32) / terms**0.5, name)
        )
    image = random.standard_normal((4, 3, 64, 64), np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "input.npy", image)
    np.save(folder / "expected.npy", ReferenceEvaluator(model).run(None, {"image": image})[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
