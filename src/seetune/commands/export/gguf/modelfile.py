"""The Modelfile, without which Ollama gives the model a bare question and samples by its own defaults."""

import re
from typing import Any

from seetune.commands.export.engine_table import NOT_IN_OLLAMA
from seetune.commands.export.gguf.ollama_template import joints_of, ollama_template
from seetune.commands.export.gguf.towers import GEMMA3, tower_of
from seetune.config.schema import GenerationSettings
from seetune.core import VERSION
from seetune.core.files import GGUF_FILE, MMPROJ_FILE
from seetune.families.base import Family
from seetune.families.chat.tools import TemplateTools
from seetune.inference.generation import decoding_options


def modelfile(family: Family, generation: GenerationSettings, context: int, licence: dict[str, Any]) -> str:
    """Returns the file's text. `licence` has the keys of the base's model card."""
    weights = (GGUF_FILE, MMPROJ_FILE) if family.vision.kinds else (GGUF_FILE,)
    stop = _one_line(family.tokenizer.decode([family.stop_id]))
    parameters = _decoding(generation) | {"num_ctx": context, "stop": stop}
    lines = [f"# Written by seetune {VERSION}.", *(f"FROM ./{name}" for name in weights), ""]
    lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
    if licence:
        names = (name for value in licence.values() for name in (value if isinstance(value, list) else [value]))
        lines += ["", "LICENSE " + _one_line(", ".join(map(str, names)))]
    lines += ["", "# The template has the default system prompt, since SYSTEM cannot hold every text."]
    return "\n".join([*lines, f'TEMPLATE """{ollama_template(family)}"""', ""])


def _decoding(settings: GenerationSettings) -> dict[str, Any]:
    # Ollama's OpenAI API replaces the temperature by 1, so only `top_k` keeps decoding greedy there.
    options = {"temperature": 0, "top_k": 1, "top_p": 1} | decoding_options(settings)
    sampling = {key: options[key] for key in ("temperature", "top_k", "top_p")}
    penalty = {"repeat_penalty": options["repetition_penalty"]}
    return sampling | penalty | ({"repeat_last_n": -1} if settings.repetition_penalty != 1 else {})


def _one_line(text: str) -> str:
    """A Modelfile has no escapes, so a line break or a quote could end the value."""
    return '"' + re.sub(r'[\s"]+', " ", text).strip() + '"'


def ollama_notes(family: Family, generation: GenerationSettings) -> list[str]:
    """Says where Ollama cannot answer as training did."""
    if family.config.model_type in NOT_IN_OLLAMA:
        return [f"Ollama 0.24 cannot run {family.name} from these files. Later versions have not been tried."]
    notes, joints = [], joints_of(family)
    if areas := family.vision.image_areas():
        notes.append(
            "Ollama 0.24 does not see pictures as training did, so prefer llama.cpp. It gives their tokens no rows and "
            f"columns, and ignores the run's limit of {areas.max_pixels:,} pixels."
        )
    if tower_of(family.config) is GEMMA3:
        notes.append(
            "Ollama 0.24 does not see pictures as training did, so prefer llama.cpp. It lets each of their tokens see "
            "only the earlier ones."
        )
    if family.vision.kinds:
        notes.append(
            "Ollama resizes pictures with another filter than training, which can change many answers. Send them at "
            "the size that the model sees, as `seetune show --pictures DIR` saves them."
        )
    if not joints.fit:
        notes.append("In Ollama, a conversation of several turns gets another prompt than in training.")
    if isinstance(family.renderer.arranger.tools, TemplateTools) and not joints.around_tools:
        notes.append("Ollama refuses requests with tools, since the Modelfile cannot write this model's calls.")
    if generation.samples:
        notes.append("Ollama's OpenAI API ignores the run's `temperature` and `top_p`, so give them in each request.")
    return notes
