"""Finding a language model's files, and its compiled module in the cache. Only a miss imports torch."""

import contextlib
import json
import os
from importlib.util import find_spec
from pathlib import Path

from tilecast.errors import InputError, TilecastError, UnsupportedError
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.support.cache import entry_path, mark_used, writing_entry
from tilecast.support.files import PathLike, refusing_os_errors
from tilecast.targets import Target

_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_MALFORMED = InputError, AttributeError, KeyError, TypeError, ValueError  # Loading the model will say what is wrong.


def require_libraries(*names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise UnsupportedError(f"generating text needs {missing[0]}: install Tilecast with its 'generate' extra")


def folder_of(model: PathLike) -> Path:
    if os.path.isdir(model):
        return Path(model).resolve()
    require_libraries("huggingface_hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if not os.isatty(2):
            disable_progress_bars()
        return Path(snapshot_download(os.fspath(model), allow_patterns=_PATTERNS, ignore_patterns=["*/*"]))
    except Exception as error:  # Its errors, and those of its HTTP library, share no base.
        raise InputError(
            f"{model} is neither a folder nor a model that can be downloaded: {str(error).strip().splitlines()[0]}"
        ) from None


def fingerprint(folder: Path) -> list[list[object]]:
    """Any write changes a file's ctime, even one that restores its mtime."""
    with refusing_os_errors("read", folder):
        files = [(path, path.stat()) for path in _files_of(folder)]
    return [[str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns] for path, status in files]


def _files_of(folder: Path) -> list[Path]:
    """An adapter's weights are added to those of a base model, and an index may name shards in other folders."""
    folders = [folder]
    if (folder / "adapter_config.json").is_file():
        with contextlib.suppress(*_MALFORMED):
            base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            folders.append(folder_of(base))
    files = {path for each in folders for path in each.iterdir()}
    for index in [path for path in files if path.name.endswith(".index.json")]:
        with contextlib.suppress(*_MALFORMED):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            files.update(index.parent / shard for shard in shards)
    return sorted(filter(Path.is_file, files))


def compiled(folder: Path, chip: Target, context: int | None, precision: str | None) -> Archive:
    path = entry_path("language-models", f"{folder} {chip} {context} {precision}")
    files = fingerprint(folder)
    with contextlib.suppress(TilecastError):  # An entry that is absent, damaged or outdated is made again.
        if (archive := read_archive(path)).manifest.attachments.get("files") == files:
            mark_used(path)
            return archive
    require_libraries("torch", "transformers")
    from tilecast.compiler.options import Options
    from tilecast.compiler.pipeline import compile_archive
    from tilecast.generation import export

    model = export.load_model(folder)
    context = export.context_of(model, context)
    decoder: dict[str, object] = {"context": context, "switches": export.switches_of(model)}
    decoder["takes_padding"] = chip.records_launches and export.takes_padding(model, context)
    described = {
        "files": files,
        "text": export.describe_text(folder, model),
        "settings": model.generation_config.to_json_string(),
        "decoder": decoder,
    }
    archive = compile_archive(export.export_model(model, context, chip.widens_weights), Options(chip, 1, precision))
    archive.manifest.attachments = described
    with writing_entry(path):
        write_archive(archive, path)
    return archive
