"""The benchmark's models, and exporting them. Run as a script, it exports one: `models.py NAME FOLDER FILE`."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Model:
    repository: str
    loader: str
    shape: tuple[int, ...]
    takes_tokens: bool = False
    part: str = ""
    attention: str | None = None  # "eager" where torch cannot export the default to ONNX.
    config: str = ""  # If given, the weights are random, for the architecture with this configuration class.

    def build(self):
        import torch
        import transformers

        class FirstResult(torch.nn.Module):
            def __init__(self, model, **options):
                super().__init__()
                self.model, self.options = model, options

            def forward(self, x):
                return self.model(x, **self.options)[0]

        loader = getattr(transformers, self.loader)
        if self.config:
            torch.manual_seed(0)
            model = loader.from_config(getattr(transformers, self.config)(), attn_implementation=self.attention)
            with torch.no_grad():  # Gives batch norms real statistics, without which the activations vanish.
                for _ in range(30 * any(isinstance(m, torch.nn.BatchNorm2d) for m in model.modules())):
                    model.train()(torch.randn(2, *self.shape[1:]))
        else:
            model = loader.from_pretrained(self.repository, dtype=torch.float32, attn_implementation=self.attention)
        options = {"use_cache": False} if self.loader == "AutoModelForCausalLM" else {}
        return FirstResult(model.get_submodule(self.part), **options).eval()

    def example(self, shape=None):
        import torch

        generator = torch.Generator().manual_seed(0)
        if self.takes_tokens:
            return torch.randint(1000, 20000, shape or self.shape, generator=generator)
        return torch.randn(shape or self.shape, generator=generator)


IMAGE = (1, 3, 224, 224)
MAIN = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 128), True),
    "bert": Model("google-bert/bert-base-uncased", "AutoModel", (1, 128), True),
    "gpt2": Model("openai-community/gpt2", "AutoModelForCausalLM", (1, 64), True),
    "resnet50": Model("microsoft/resnet-50", "AutoModelForImageClassification", IMAGE),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", IMAGE),
    "whisper": Model("openai/whisper-tiny", "AutoModel", (1, 80, 3000), part="encoder"),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (1, 32), True),
}
# Other architectures and shapes, to show that the speed is not particular to the main seven.
MORE = {
    "minilm-32x128": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (32, 128), True),
    "minilm-1x8": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 8), True),
    "distilbert-1x512": Model("distilbert/distilbert-base-uncased", "AutoModel", (1, 512), True),
    "t5-encoder": Model("google-t5/t5-small", "AutoModel", (1, 77), True, part="encoder", attention="eager"),
    "dinov2": Model("facebook/dinov2-small", "AutoModel", IMAGE),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", "AutoModelForCTC", (1, 32000)),
    "mobilenet-v2": Model("", "AutoModelForImageClassification", IMAGE, config="MobileNetV2Config"),
    "convnext": Model("", "AutoModelForImageClassification", IMAGE, config="ConvNextConfig"),
    "swin": Model("", "AutoModelForImageClassification", IMAGE, attention="eager", config="SwinConfig"),
    "regnet": Model("", "AutoModelForImageClassification", IMAGE, config="RegNetConfig"),
}
MODELS = MAIN | MORE


def export(name: str, folder: Path) -> None:
    """Write the model as ONNX and .pt2, with an input and eager PyTorch's result for it."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    net, x = MODELS[name].build(), MODELS[name].example()
    with torch.no_grad():
        expected = net(x)
        program = torch.export.export(net, (x,))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, (x,), folder / "model.onnx", verbose=False)
    np.save(folder / "input.npy", x.numpy())
    np.save(folder / "expected.npy", expected.numpy())


def export_dynamic(name: str, folder: Path) -> None:
    """With a dynamic batch, and for text a dynamic length."""
    import torch

    model = MODELS[name]
    dimensions = dict.fromkeys([0, 1] if model.takes_tokens else [0], torch.export.Dim.DYNAMIC)
    with torch.no_grad():
        program = torch.export.export(
            model.build(), (model.example((2, *model.shape[1:])),), dynamic_shapes=[dimensions]
        )
    torch.onnx.export(program, f=folder / "dynamic.onnx", verbose=False)


def export_int8(name: str, folder: Path) -> None:
    """As ONNX Runtime advises: CNNs with calibrated scales in QDQ form, the rest with scales found at run time."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": np.load(folder / "input.npy")}])

        def get_next(self):
            return next(self.batches, None)

    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    if sum(node.op_type == "Conv" for node in model.graph.node) > 10:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            model, folder / "int8.onnx", Calibration(), per_channel=True, activation_type=unsigned
        )
    else:
        quantization.quantize_dynamic(model, folder / "int8.onnx", ["MatMul"], per_channel=True)


EXPORTS = {"expected.npy": export, "dynamic.onnx": export_dynamic, "int8.onnx": export_int8}

if __name__ == "__main__":
    EXPORTS[sys.argv[3]](sys.argv[1], Path(sys.argv[2]))
