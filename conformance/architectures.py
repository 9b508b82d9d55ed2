"""Further architectures with random weights and a dynamic batch, beside eager PyTorch: `architectures.py [WORD...]`."""

import argparse
import warnings

import torch
import transformers
from tally import Ledger, Outcome, add_common_options, failure, tally
from torch.export import Dim

import tilecast

TEXT = {"vocab_size": 99, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
VISION = {key: value for key, value in TEXT.items() if key != "vocab_size"} | {"image_size": 64, "patch_size": 8}
SEQ2SEQ = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
WORDS = {"vocab_size": 99, "pad_token_id": 0, "decoder_start_token_id": 0, "use_cache": False}
T5 = WORDS | {"d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4}
AUDIO = TEXT | {"conv_dim": [24] * 7, "num_conv_pos_embedding_groups": 4, "num_conv_pos_embeddings": 16}
BACKBONE = {"model_type": "resnet", "hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4, "out_indices": [2, 3, 4]}
DETECTOR = SEQ2SEQ | {"d_model": 64, "num_queries": 10, "backbone_config": BACKBONE}

IDS = {"input_ids": (11,)}
IMAGE = {"pixel_values": (3, 64, 64)}
WAVE = {"input_values": (4000,)}
TARGETS = {"decoder_input_ids": (7,)}
# By their names in transformers: the inputs' shapes without the batch, and the configuration.
ARCHITECTURES = {
    "DetrForObjectDetection": (IMAGE, DETECTOR),
    "ConditionalDetrForObjectDetection": (IMAGE, DETECTOR),
    "DeformableDetrForObjectDetection": (IMAGE, DETECTOR | {"decoder_layers": 2}),
    "TableTransformerForObjectDetection": (IMAGE, DETECTOR),
    "YolosForObjectDetection": (IMAGE, VISION | {"image_size": [96, 80], "num_detection_tokens": 5}),
    "HubertModel": (WAVE, AUDIO),
    "WavLMModel": (WAVE, AUDIO),
    "Wav2Vec2ConformerModel": (WAVE, AUDIO),
    "ASTModel": ({"input_values": (64, 32)}, VISION | {"max_length": 64, "num_mel_bins": 32}),
    "SEWModel": (WAVE, AUDIO | {"conv_kernel": [10, 3, 3, 3, 3, 2, 2], "conv_stride": [5, 2, 2, 2, 2, 2, 2]}),
    "WhisperForConditionalGeneration": (
        {"input_features": (20, 50)} | TARGETS,
        SEQ2SEQ | WORDS | {"num_mel_bins": 20, "max_source_positions": 25},
    ),
    "T5ForConditionalGeneration": (IDS | TARGETS, T5),
    "MarianMTModel": (IDS | TARGETS, SEQ2SEQ | WORDS | {"decoder_vocab_size": 99}),
    "PegasusForConditionalGeneration": (IDS | TARGETS, SEQ2SEQ | WORDS),
    "MixtralForCausalLM": (IDS, EXPERTS | {"num_local_experts": 4}),
    "Qwen3MoeForCausalLM": (IDS, EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16}),
    "OlmoeForCausalLM": (IDS, EXPERTS | {"num_experts": 8}),
    "MambaForCausalLM": (IDS, DECODER | {"state_size": 4}),
    "RwkvForCausalLM": (IDS, DECODER),
    "Gemma2ForCausalLM": (IDS, DECODER | {"head_dim": 16, "sliding_window": 4}),
    "FNetModel": (IDS, TEXT),
    "Dinov2Model": (IMAGE, VISION | {"image_size": 96}),
    "EfficientNetModel": (
        IMAGE,
        {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320, "initializer_range": 1.0},
    ),
    "MobileViTModel": (IMAGE, {"hidden_sizes": [32, 48, 64], "neck_hidden_sizes": [16, 16, 24, 32, 48, 64, 96]}),
    "RegNetModel": (IMAGE, {"hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4, "groups_width": 8}),
    "PoolFormerModel": (IMAGE, {"hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4}),
    "Swinv2Model": (
        IMAGE,
        {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
    ),
    "CLIPVisionModel": (IMAGE, VISION),
}


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs):
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return next(y for y in results.values() if y.is_floating_point())


def build(name: str):
    torch.manual_seed(0)
    shapes, settings = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))

    def inputs(batch):
        return tuple(
            torch.randint(3, 99, (batch, *s)) if "ids" in n else torch.randn(batch, *s) for n, s in shapes.items()
        )

    net = Logits(model, list(shapes)).eval()
    norms = torch.nn.modules.batchnorm._BatchNorm
    for norm in (m for m in net.modules() if isinstance(m, norms)):
        norm.train().momentum = 1.0  # One batch then sets the statistics, without which the activations vanish.
    net(*inputs(8))
    return net.eval(), inputs


@torch.no_grad()
def outcome(name: str) -> Outcome:
    torch.set_num_threads(1)
    try:
        net, inputs = build(name)
        example = inputs(2)
        module = tilecast.compile(net, example, dynamic_shapes=(({0: Dim.DYNAMIC},) * len(example),), threads=1)
        for args in inputs(1), inputs(3):
            expected = net(*args)
            error = float((module(*args) - expected).norm() / expected.norm())
            assert error < 1e-4, f"the relative error is {error:.1e}"
    except tilecast.UnsupportedError as error:
        return Outcome("refused", " ".join(str(error).split())[:400])
    except Exception as error:
        return failure(error)
    return Outcome("passed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    names = [name for name in ARCHITECTURES if any(word in name for word in options.words)]
    return Ledger("architectures").settle(tally(outcome, names, "architectures"), options.record)


if __name__ == "__main__":
    raise SystemExit(main())
