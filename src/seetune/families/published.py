"""Model folders that were published with code of their own. We read their data files, and hand all of them on."""

import base64
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import AddedToken
from tokenizers.normalizers import Normalizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from seetune.config.schema import ModelSettings, PromptSettings
from seetune.core.errors import ConfigError

SIDE_FILES = (
    *("*.py", "*.tiktoken", "tiktoken.model", "*.ttf", "LICENSE*", "NOTICE*", "chat_template.*"),
    *("tokenizer_config.json", "special_tokens_map.json", "preprocessor_config.json"),
)
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
NON_WORDS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


class PublishedFolder:
    """The data files of a model that was published with code of its own."""

    def __init__(self, source: str, settings: ModelSettings, prompt: PromptSettings) -> None:
        if changed := prompt.changed("add_tokens", "add_special_tokens"):
            raise ConfigError(f"{changed[0]}: this model's tokenizer files cannot store new tokens. Remove the key.")
        wanted = [*SIDE_FILES, "config.json"]
        local = Path(source).is_dir()
        self.path = Path(source if local else snapshot_download(source, allow_patterns=wanted, **settings.hub_options))

    def read_json(self, name: str) -> dict[str, Any]:
        return json.loads((self.path / name).read_bytes())

    def read_ranks(self, name: str) -> dict[bytes, int]:
        """Reads a vocabulary. tiktoken would keep a copy by path, and miss that the file has changed."""
        lines = (line.split() for line in (self.path / name).read_bytes().splitlines() if line.strip())
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def build_tokenizer(
    ranks: dict[bytes, int], pattern: str, specials: Mapping[int, str], normalizer: Normalizer | None = None
) -> Any:
    class Converter(TikTokenConverter):
        """A converter for ranks that are in memory already."""

        def load_tiktoken_bpe(self, _: Any) -> dict[bytes, int]:
            return ranks

        def extract_vocab_merges_from_model(self, file: Any) -> Any:
            vocabulary, merges = super().extract_vocab_merges_from_model(file)
            # Ids that no special token has are filled with names that no text is ever split into.
            above = range(len(ranks), max(specials) + 1)
            return vocabulary | {specials.get(n, f"<|reserved_token_{n}|>"): n for n in above}, merges

    backend = Converter(pattern=pattern).converted()
    backend.normalizer = normalizer
    backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in specials.values()])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@dataclass(frozen=True)
class PublishedProcessor:
    """As much of a transformers processor as a family uses."""

    folder: PublishedFolder
    tokenizer: Any
    chat_template: str
    image_settings: dict[str, Any]
    changed_files: Mapping[str, dict[str, Any]]
    """The JSON files that are saved with this content, by name."""

    def apply_chat_template(self, messages: list[dict[str, Any]], chat_template: str | None, **options: Any) -> str:
        template = chat_template or self.chat_template
        return self.tokenizer.apply_chat_template(messages, chat_template=template, **options)

    def to_json_string(self) -> str:
        return json.dumps(self.image_settings)

    def save_pretrained(self, folder: Path) -> None:
        for file in {file for pattern in SIDE_FILES for file in self.folder.path.glob(pattern) if file.is_file()}:
            shutil.copyfile(file, folder / file.name)
        for name, content in self.changed_files.items():
            if (folder / name).exists():  # an adapter's folder has no config.json, and gets none
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")
