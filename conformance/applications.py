"""Other people's packages, unchanged, on either engine: `applications.py NAME ENGINE FILE` pickles an answer to FILE.

`make test-published` installs them in build/applications. Each run is a process of its own, as a user's would be.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from published import from_hub, voice

PACKAGES = Path(__file__).parents[1] / "build" / "applications"
SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Compilers are patient.", "Hello"]


def rapidocr() -> Any:
    import cv2
    from rapidocr_onnxruntime import RapidOCR

    image = np.full((240, 900, 3), 255, np.uint8)
    for row, text in enumerate(SENTENCES):
        cv2.putText(image, text, (20, 60 + 70 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.0, (0, 0, 0), 2)
    lines, _ = RapidOCR()(image)
    return [(np.array(box), text, float(score)) for box, text, score in lines]


def magika() -> Any:
    from magika import Magika

    results = Magika().identify_paths([Path(__file__), Path(__file__).parents[1] / "Makefile"])
    return [(str(result.output.label), float(result.score)) for result in results]


def silero_vad() -> Any:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    sound = torch.from_numpy(voice(1, 32000)[0] * (np.arange(32000) % 16000 > 6000))
    return model.audio_forward(sound, 16000).numpy(), get_speech_timestamps(sound, model, threshold=0.1)


def fastembed() -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    needed = "onnx/model.onnx", "config.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"
    folder = [from_hub(name, file) for file in needed][-1].parent
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    return list(TextEmbedding(name, specific_model_path=str(folder)).embed(SENTENCES))


def piper() -> Any:
    from piper_tts import PiperVoice, SynthesisConfig

    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    speaker = PiperVoice.load(*(from_hub("rhasspy/piper-voices", name) for name in (stem, f"{stem}.json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return [chunk.audio_float_array for chunk in speaker.synthesize(SENTENCES[0], without_noise)]


def onnx_asr() -> Any:
    from onnx_asr.preprocessors.preprocessor import OnnxPreprocessor
    from onnx_asr.preprocessors.resampler import Resampler

    sound = Resampler(16000, {})(voice(2, 48000), np.array([48000, 30000]), 48000)
    return [OnnxPreprocessor(name, {})(*sound) for name in ("nemo128", "kaldi", "whisper80")]


APPLICATIONS = {each.__name__: each for each in (rapidocr, magika, silero_vad, fastembed, piper, onnx_asr)}


def answer_of(name: str, engine: str) -> tuple[Any, float]:
    """Also gives the seconds from the start of the process to its end."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer")
        start = time.perf_counter()
        subprocess.run([sys.executable, __file__, name, engine, file], check=True)
        seconds = time.perf_counter() - start
        return pickle.loads(file.read_bytes()), seconds


def main(name: str, engine: str, file: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.path.append(str(PACKAGES))
    if engine == "tilecast":
        import tilecast.onnxruntime

        tilecast.onnxruntime.install()
    answer = APPLICATIONS[name]()
    assert sys.modules["onnxruntime"].__name__.startswith(engine)
    Path(file).write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
