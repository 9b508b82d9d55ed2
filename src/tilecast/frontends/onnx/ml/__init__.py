"""Classical models, in the domain `ai.onnx.ml`.

Converters are called as described in `operators`, but lists of numbers arrive as arrays. Where the standard is vague,
they do as ONNX Runtime does, since converters are tested against that.
"""

from tilecast.frontends.onnx.ml import encoders, features, linear, svm, trees

CONVERTERS = {name: each for part in (encoders, features, linear, svm, trees) for name, each in part.CONVERTERS.items()}
