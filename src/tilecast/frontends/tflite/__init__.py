"""The TFLite front end."""

from pathlib import Path

import numpy as np

from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.program import Model
from tilecast.frontends.tflite.flatbuffer import read_model
from tilecast.frontends.tflite.importer import translate_model


def import_tflite(source: Path | bytes, files: ModelFiles, dimensions: Dimensions) -> Model:
    is_file = isinstance(source, Path)
    contents = files.map(source) if isinstance(source, Path) else np.frombuffer(source, np.uint8)
    return translate_model(read_model(contents, str(source) if is_file else "the model"), dimensions)
