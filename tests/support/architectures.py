"""Small encoders, decoders and CNNs from transformers, with random weights."""

import torch
import transformers

from support import randint, randn

TEXT = {"vocab_size": 99, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
VISION = {key: value for key, value in TEXT.items() if key != "vocab_size"} | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 99, "d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 80, "decoder_ffn_dim": 80}
CNN = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}

# The kind of input, the configuration, and optionally the part of the model to compile.
ARCHITECTURES = {
    "Bert": ("text", TEXT),
    "Roberta": ("text", TEXT),
    "MPNet": ("text", TEXT),
    "DebertaV2": ("text", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "GPT2": ("text", TEXT | {"use_cache": False}),
    "Llama": ("text", TEXT | {"num_key_value_heads": 2, "use_cache": False}),
    "GPTNeoX": ("text", TEXT | {"use_cache": False}),
    "Bloom": ("text", TEXT | {"use_cache": False}),
    "T5": (
        "text",
        {"vocab_size": 99, "d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4},
        "encoder",
    ),
    "Bart": ("text", SEQ2SEQ | {"use_cache": False}),
    "ViT": ("image", VISION),
    "Swin": ("image", {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}),
    "ResNet": ("image", CNN),
    "ConvNext": ("image", CNN),
    "MobileNetV2": ("image", {"depth_multiplier": 0.25}),
    "Bit": ("image", {"hidden_sizes": [32, 64], "depths": [1, 1], "num_groups": 8}),
    "Segformer": ("image", CNN | {"num_attention_heads": [1, 2, 4, 4], "sr_ratios": [4, 2, 1, 1]}),
    "Whisper": ("mel", SEQ2SEQ | {"num_mel_bins": 20, "max_source_positions": 25}, "encoder"),
    "Wav2Vec2": (
        "audio",
        TEXT | {"conv_dim": [24] * 7, "num_conv_pos_embedding_groups": 4, "num_conv_pos_embeddings": 16},
    ),
}
SHAPES = {"image": (3, 32, 32), "mel": (20, 50), "audio": (4000,)}


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[0]


def inputs(kind, batch, length):
    if kind != "text":
        return (randn(batch, *SHAPES[kind]),)
    return randint(3, 99, batch, length), (torch.arange(length) < length - torch.arange(batch)[:, None]).long()


def build(name):
    kind, settings, *part = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(getattr(transformers, f"{name}Config")(**settings))
    net = FirstResult(model.get_submodule("".join(part)))
    with torch.no_grad():
        for norm in (m for m in net.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.momentum = 1.0  # One batch then sets the statistics, without which the activations vanish.
        if kind == "image":
            net.train()(*inputs(kind, 8, 0))
    return kind, net.eval()
