"""The benchmark's models: how to build each, feed it and export it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers


class OneResult(torch.nn.Module):
    """A Hugging Face model as a function from one tensor to its first result."""

    def __init__(self, model, **options):
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x):
        return self.model(x, **self.options)[0]


@dataclass(frozen=True)
class Model:
    repository: str
    loader: str
    shape: tuple[int, ...]
    takes_tokens: bool = False
    part: Callable = lambda model: model

    def build(self) -> torch.nn.Module:
        loader = getattr(transformers, self.loader)
        model = self.part(loader.from_pretrained(self.repository, dtype=torch.float32))
        options = {"use_cache": False} if self.loader == "AutoModelForCausalLM" else {}
        return OneResult(model, **options).eval()

    def example(self, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        if self.takes_tokens:
            return torch.randint(1000, 20000, shape or self.shape, generator=generator)
        return torch.randn(shape or self.shape, generator=generator)


IMAGE = (1, 3, 224, 224)
MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 128), True),
    "bert": Model("google-bert/bert-base-uncased", "AutoModel", (1, 128), True),
    "gpt2": Model("openai-community/gpt2", "AutoModelForCausalLM", (1, 64), True),
    "resnet50": Model("microsoft/resnet-50", "AutoModelForImageClassification", IMAGE),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", IMAGE),
    "whisper": Model("openai/whisper-tiny", "AutoModel", (1, 80, 3000), part=lambda model: model.encoder),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (1, 32), True),
}


def export(name: str, folder: Path) -> None:
    """Write the model as ONNX and .pt2, with an input and eager PyTorch's result for it."""
    folder.mkdir(parents=True, exist_ok=True)
    net, x = MODELS[name].build(), MODELS[name].example()
    with torch.no_grad():
        expected = net(x)
        program = torch.export.export(net, (x,))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, (x,), folder / "model.onnx", verbose=False)
    np.save(folder / "input.npy", x.numpy())
    np.save(folder / "expected.npy", expected.numpy())
