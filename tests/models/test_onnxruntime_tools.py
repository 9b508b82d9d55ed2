"""What ONNX Runtime's optimisers and quantisers make of small models and of published ones, against that runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer
from support import categories, relative_error
from support.contrib import integers, normal
from torch import nn

import tilecast

LEVELS = onnxruntime.GraphOptimizationLevel


def session(path, level=LEVELS.ORT_DISABLE_ALL, saved_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(saved_as)
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or products saturate, on CPUs without VNNI.
    return onnxruntime.InferenceSession(path, options)


def own_operations(path):
    return {node.op_type for node in onnx.load(path).graph.node if node.domain == "com.microsoft"}


def check(path, calls, operations, tolerance=1e-5):
    assert own_operations(path) >= set(operations.split())
    module = tilecast.compile(path)
    oracle = session(path)
    for call in calls:
        actual = module.run([call[x.name] for x in module.inputs])
        for got, want in zip(actual, oracle.run(None, call), strict=True):
            assert relative_error(got, want) < tolerance
    return module


# Each tool takes a file and the folder for its result.


def extended(path, folder):
    session(path, LEVELS.ORT_ENABLE_EXTENDED, folder / "extended.onnx")
    return folder / "extended.onnx"


def fused(path, folder, kind="bert", **options):
    optimizer.optimize_model(str(path), kind, opt_level=0, **options).save_model_to_file(str(folder / "fused.onnx"))
    return folder / "fused.onnx"


def dynamic(path, folder):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, folder / "dynamic.onnx", reduce_range=True, extra_options=options)
    return folder / "dynamic.onnx"


def static(path, folder, calls, form=quantization.QuantFormat.QOperator):
    class Reader(quantization.CalibrationDataReader):
        rest = iter(calls)

        def get_next(self):
            return next(self.rest, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(path, folder / "static.onnx", Reader(), form, **types)
    return folder / "static.onnx"


def four_bits(path, folder, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "four_bits.onnx"))
    return folder / "four_bits.onnx"


def bitsandbytes(path, folder):
    quantizer = MatMulBnb4Quantizer(onnx.load(path), MatMulBnb4Quantizer.NF4, 64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "bitsandbytes.onnx"))
    return folder / "bitsandbytes.onnx"


def exported(net, calls, folder, opset=17):
    """By the TorchScript exporter, whose spellings the tools know."""
    first, second = calls
    axes = {
        name: {n: f"size{a}_{b}" for n, (a, b) in enumerate(zip(x.shape, second[name].shape, strict=True)) if a != b}
        for name, x in first.items()
    }
    path = folder / "model.onnx"
    inputs = tuple(map(torch.from_numpy, first.values()))
    torch.onnx.export(
        net.eval(), inputs, path, input_names=list(first), dynamic_axes=axes, opset_version=opset, dynamo=False
    )
    return path


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(channels, 16, 3, padding=1) for channels in (3, 16, 16))
        self.head = nn.Sequential(nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, 10), nn.Softmax(-1))

    def forward(self, x):
        x = nn.functional.relu6(self.convolutions[0](x))
        y = nn.functional.silu(self.convolutions[1](x))
        z = nn.functional.leaky_relu(self.convolutions[2](y) + x)
        both = nn.functional.avg_pool2d(torch.cat([y, z], 1), 2)
        return self.head(nn.functional.adaptive_avg_pool2d(both, 1).flatten(1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(24, 32, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        return self.head(self.lstm(x)[0])


IMAGES = [{"x": normal(*shape)} for shape in ((1, 3, 12, 12), (3, 3, 8, 16))]
ONE_STEP = 10 / 255  # Of a quantised probability, relative to one of ten classes.
SEQUENCES = [{"x": normal(length, 1, 24)} for length in (5, 17)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "calls", "tool", "operations", "tolerance"),
    [
        (Classifier, IMAGES, extended, "FusedConv FusedGemm QuickGelu", 1e-5),
        (
            Classifier,
            IMAGES,
            lambda path, folder: static(path, folder, IMAGES),
            "QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul "
            "QLinearSigmoid QLinearSoftmax",
            ONE_STEP,
        ),
        (
            Classifier,
            IMAGES,
            lambda path, folder: extended(static(path, folder, IMAGES, quantization.QuantFormat.QDQ), folder),
            "QGemm QLinearAdd QLinearSoftmax",
            ONE_STEP,
        ),
        (
            Tagger,
            SEQUENCES,
            lambda path, folder: extended(dynamic(path, folder), folder),
            "DynamicQuantizeLSTM DynamicQuantizeMatMul",
            1e-2,
        ),
        (Tagger, SEQUENCES, four_bits, "MatMulNBits", 1e-5),
    ],
)
def test_small_models(net, calls, tool, operations, tolerance, tmp_path):
    torch.manual_seed(0)
    check(tool(exported(net(), calls, tmp_path), tmp_path), calls, operations, tolerance)


def tokens(batch, length):
    mask = np.arange(length) < np.linspace(length, length // 2, batch)[:, None]
    ids = integers(1000, 9000, batch, length, dtype=np.int64)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def four_bit_tables(path, folder):
    """The quantiser relabels a file as opset 21 without converting it."""
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), folder / "converted.onnx")
    return four_bits(folder / "converted.onnx", folder, op_types_to_quantize=("MatMul", "Gather"))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("tool", "operations"),
    [
        (extended, "BiasGelu FusedMatMul"),
        (fused, "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization"),
        (four_bit_tables, "GatherBlockQuantized MatMulNBits"),
        (bitsandbytes, "MatMulBnb4"),
    ],
)
def test_minilm(tool, operations, tmp_path):
    path = tool(minilm(), tmp_path)
    module = check(path, [tokens(1, 128), tokens(3, 11)], operations)
    assert categories(module).count("attention") == 6
    assert module.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("tools", "operations"),
    [
        ((fused, dynamic), "QAttention QEmbedLayerNormalization"),
        ((dynamic, extended), "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    ],
)
def test_minilm_with_quantised_data(tools, operations, tmp_path):
    """A rounding that goes the other way grows from layer to layer, so the measure is what quantising itself costs."""
    path = tools[1](tools[0](minilm(), tmp_path), tmp_path)
    call = tokens(1, 128)
    cost = relative_error(*(session(each).run(None, call)[0] for each in (path, minilm())))
    assert categories(check(path, [call], operations, cost / 3)).count("attention") == 6


class Logits(nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), use_cache=False).logits


@pytest.mark.pretrained
def test_gpt2(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="eager")
    calls = [{"ids": x["input_ids"], "mask": x["attention_mask"]} for x in (tokens(1, 24), tokens(2, 7))]
    path = fused(exported(Logits(model, "input_ids", "attention_mask"), calls, tmp_path), tmp_path, "gpt2")
    assert categories(check(path, calls, "FastGelu SkipLayerNormalization")).count("attention") == 12


@pytest.mark.pretrained
def test_whisper(tmp_path):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    prompts = [tokens(1, length) for length in (5, 9)]
    calls = [{"features": normal(1, 80, 3000), "ids": x["input_ids"], "mask": x["attention_mask"]} for x in prompts]
    path = exported(Logits(model, "input_features", "decoder_input_ids", "decoder_attention_mask"), calls, tmp_path)
    path = fused(path, tmp_path, "bart", num_heads=6, hidden_size=384)
    assert categories(check(path, calls, "BiasGelu SkipLayerNormalization", 1e-4)).count("attention") == 12


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), nn.GroupNorm(32, 64), nn.SiLU())
        self.middle = nn.Conv2d(64, 64, 3, 2, 1)
        self.gates = nn.Linear(64, 128)
        self.up = nn.Sequential(nn.GroupNorm(32, 64), nn.SiLU(), nn.Conv2d(64, 4, 3, padding=1))

    def forward(self, x):
        x = self.down(x)
        y = self.middle(x)
        up, gate = self.gates(y.flatten(2).transpose(1, 2)).chunk(2, -1)
        y = (up * nn.functional.gelu(gate)).transpose(1, 2).reshape(y.shape)
        return self.up(x + nn.functional.interpolate(y, scale_factor=2))


@pytest.mark.slow
def test_a_unet(tmp_path):
    """Its fused operations have no CPU kernel in ONNX Runtime, so the oracle runs the file from before."""
    calls = [{"x": normal(*shape)} for shape in ((1, 4, 16, 16), (2, 4, 8, 12))]
    plain = exported(UNet(), calls, tmp_path)
    path = fused(plain, tmp_path, "unet")
    assert own_operations(path) >= {"BiasSplitGelu", "GroupNorm", "NhwcConv"}
    module = tilecast.compile(path)
    for call in calls:
        assert relative_error(module(**call), session(plain).run(None, call)[0]) < 1e-5


@pytest.mark.pretrained
def test_quantised_kokoro_by_its_length_and_spectrum():
    """One rounding that goes the other way moves its durations by 3%, in ONNX Runtime too. So frames do not line up."""

    def spectrum(waveform):
        frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 1024)[::256]
        return np.log(abs(np.fft.rfft(frames * np.hanning(1024))).mean(0))

    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    given = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]]),
        "style": np.zeros((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
    (expected,) = session(path).run(None, given)
    actual = tilecast.compile(path)(**given)
    assert actual.size == pytest.approx(expected.size, rel=0.05)
    assert abs(spectrum(actual) - spectrum(expected)).mean() < spectrum(expected).std() / 4
