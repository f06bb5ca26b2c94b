"""The names of a run's files, and how a small one is read and written."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from seetune.core.errors import ConfigError, ResourceError

FORMAT_VERSION = 2
RUN_FILE = "run.json"
CONFIG_FILE = "seetune_config.yaml"
ACCOUNTS_FILE = "data_accounts.json"
LOG_FILE = "trainer_log.jsonl"
STATUS_FILE = "seetune_status.json"
COMPLETIONS_FILE = "completions.jsonl"
GROUPS_FILE = "seetune_groups.jsonl"
REFERENCE_FILE = "reference_log_probs.npz"
"""Not safetensors, since some loaders take every such file in a folder for weights."""
TRAINER_STATE = "trainer_state.json"
STATE_FILE = "seetune_state.json"
MODEL_FILE = "seetune_model.json"
FORMAT_1_RUN = "seetune_format1.json"
ROWS_FILE = "seetune_rows.npz"
EVALUATION_FILE = "evaluation.json"
AUDIT_FILE = "audit.json"
CORRECTIONS_FILE = "seetune_corrections.jsonl"
REPLACES = "seetune_replaces"
"""The field in which a correction lists the rows that give way to it, by the hashes of their content."""
PREDICTIONS_FILE = "generated_predictions.jsonl"
EXPORT_FILE = "seetune_export.json"
GGUF_FILE = "model.gguf"
IS_GGUF = "is a GGUF export, which llama.cpp runs and seetune does not. Name the run that it was made from."
MMPROJ_FILE = "mmproj.gguf"
MODELFILE = "Modelfile"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_FILES = ("*model*.safetensors", "*model*.bin", "non_lora_*.bin", "vit.safetensors")
OF_A_MODEL = (*WEIGHT_FILES, EXPORT_FILE)
"""A folder with any of these holds a model. A GGUF export has no weights that seetune reads."""

RUN_RECORDS = (RUN_FILE, ACCOUNTS_FILE, LOG_FILE)
"""Written before the first step."""
SCORE_RECORDS = ("eval_results.json", "predict_results.json", "all_results.json", PREDICTIONS_FILE)
PLOTS = "training_*.png"
"""A stage names its own plots, so this may also match a user's files."""
RESULT_RECORDS = (TRAINER_STATE, "train_results.json", "training_*loss.png", "training_rewards_*.png", *SCORE_RECORDS)
"""They describe the result, and go when it does."""


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def check_writable(folder: Path, key: str = "output_dir") -> None:
    """Creates the folder, and raises a `ConfigError` that names the key if nothing can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{key}: cannot write to {folder}: {error.strerror}. Choose another folder.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The tokenizers package raises a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "(os error " not in str(error):
            raise
        raise ResourceError(
            f"Cannot write {path}: {error}. Earlier checkpoints are intact. Free some disk space, or lower "
            "save_total_limit, and start the same command again."
        ) from None


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path to write to, and then renames that file to `path`.

    `path` stays as it was if the block fails or deletes the file. A caller that holds a lock may give a fixed
    `partial`, so that the file of a killed process is overwritten later.
    """
    partial = partial or path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        if partial.exists():
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a whole file. A reader sees the old file or the new one, also after a power cut."""
    with writing(path), replacing(path) as partial, partial.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def encoded(text: str) -> bytes:
    """Encodes as UTF-8. Surrogates from a file name that is not UTF-8 become escapes, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")


def json_bytes(value: Any) -> bytes:
    return encoded(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encoded(text))


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's JSON object. It is empty if the file is missing or incomplete."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON file that has our `format_version`. It returns an empty object for any other file."""
    stored = read_json(path)
    version = stored.get("format_version")
    if not isinstance(version, int):
        return {}
    if version > FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a later release of seetune. Upgrade to open it.")
    return stored
