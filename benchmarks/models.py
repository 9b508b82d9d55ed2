"""The benchmark's models, and exporting them. Run as a script, it exports one: `models.py NAME FOLDER FILE`."""

import os
import sys
from dataclasses import dataclass, field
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
    config: str = ""  # With `sizes`, it gives the architecture without a download. The weights are then random.
    sizes: dict = field(default_factory=dict)

    def build(self, pretrained=True):
        import torch
        import transformers

        class FirstResult(torch.nn.Module):
            def __init__(self, model, **options):
                super().__init__()
                self.model = model
                self.options = options

            def forward(self, x):
                return self.model(x, **self.options)[0]

        loader = getattr(transformers, self.loader)
        if not (pretrained and self.repository):
            torch.manual_seed(0)
            model = loader.from_config(
                getattr(transformers, self.config)(**self.sizes), attn_implementation=self.attention
            )
            for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
                norm.momentum = None
            with torch.no_grad():  # Gives batch norms real statistics, without which the activations vanish.
                for _ in range(3 * any(isinstance(m, torch.nn.BatchNorm2d) for m in model.modules())):
                    model.train()(torch.randn(2, *self.shape[1:]))
        else:
            model = loader.from_pretrained(self.repository, dtype=torch.float32, attn_implementation=self.attention)
        options = {"use_cache": False} if self.loader == TEXT else {}
        return FirstResult(model.get_submodule(self.part), **options).eval()

    def in_bf16(self, batch):
        """With random weights, and an input."""
        import torch

        x = self.example((batch, *self.shape[1:]))
        return self.build(pretrained=False).to(torch.bfloat16), x if self.takes_tokens else x.to(torch.bfloat16)

    def example(self, shape=None):
        import torch

        generator = torch.Generator().manual_seed(0)
        if self.takes_tokens:
            return torch.randint(1000, 20000, shape or self.shape, generator=generator)
        return torch.randn(shape or self.shape, generator=generator)


IMAGE = (1, 3, 224, 224)
CLASSES = {"num_labels": 1000}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SMOLLM2 = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TEXT = "AutoModelForCausalLM"
IMAGES = "AutoModelForImageClassification"
MAIN = {
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 128), True, config="BertConfig", sizes=MINILM
    ),
    "bert": Model("google-bert/bert-base-uncased", "AutoModel", (1, 128), True, config="BertConfig"),
    "gpt2": Model("openai-community/gpt2", TEXT, (1, 64), True, config="GPT2Config"),
    "resnet50": Model("microsoft/resnet-50", IMAGES, IMAGE, config="ResNetConfig", sizes=CLASSES),
    "vit": Model("google/vit-base-patch16-224", IMAGES, IMAGE, config="ViTConfig", sizes=CLASSES),
    "whisper": Model("openai/whisper-tiny", "AutoModel", (1, 80, 3000), part="encoder", config="WhisperConfig"),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", TEXT, (1, 32), True, config="LlamaConfig", sizes=SMOLLM2),
}
# Other architectures and shapes, to show that the speed is not particular to the main seven.
MORE = {
    "minilm-32x128": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (32, 128), True),
    "minilm-1x8": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 8), True),
    "distilbert-1x512": Model("distilbert/distilbert-base-uncased", "AutoModel", (1, 512), True),
    "t5-encoder": Model("google-t5/t5-small", "AutoModel", (1, 77), True, part="encoder", attention="eager"),
    "dinov2": Model("facebook/dinov2-small", "AutoModel", IMAGE),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", "AutoModelForCTC", (1, 32000)),
    "mobilenet-v2": Model("", IMAGES, IMAGE, config="MobileNetV2Config"),
    "convnext": Model("", IMAGES, IMAGE, config="ConvNextConfig"),
    "swin": Model("", IMAGES, IMAGE, attention="eager", config="SwinConfig"),
    "regnet": Model("", IMAGES, IMAGE, config="RegNetConfig"),
}
MODELS = MAIN | MORE


def export(name: str, folder: Path) -> None:
    """Write the model as ONNX and .pt2, with an input and eager PyTorch's result for it."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    net = MODELS[name].build()
    x = MODELS[name].example()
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
