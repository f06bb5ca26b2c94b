"""Our keys beside those of the installed transformers and DeepSpeed, which both import torch."""

from dataclasses import MISSING

import pytest
from transformers import Seq2SeqTrainingArguments

from seetune.config.dialects.keys import NOTED, REFUSED, RENAMED, TRANSLATED
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import SECTION_OF


def test_every_key_of_transformers_trainer_is_known():
    known = {*SECTION_OF, *RENAMED, *TRANSLATED, *NOTED, *REFUSED}
    assert Seq2SeqTrainingArguments.__dataclass_fields__.keys() <= known


def test_no_default_of_transformers_trainer_is_refused():
    defaults = {name: field.default for name, field in Seq2SeqTrainingArguments.__dataclass_fields__.items()}
    switched_off = {key: defaults[key] for key in defaults.keys() & REFUSED.keys() if defaults[key] is not MISSING}
    assert "label_smoothing_factor" in switched_off
    assert resolve({"model_name_or_path": "m"} | switched_off, needs_data=False)[1] == []


def test_both_of_deepspeeds_names_for_a_key_are_accepted():
    config = pytest.importorskip("deepspeed.runtime.zero.config").DeepSpeedZeroConfig
    names = {name: field.alias for name, field in config.model_fields.items() if field.alias}
    assert "gather_16bit_weights_on_model_save" in names
    for spelled in (names.keys(), names.values()):
        file = {"zero_optimization": dict.fromkeys(spelled, 1) | {"stage": 3}}
        settings = {"model_name_or_path": "m", "deepspeed": file}
        assert resolve(settings, needs_data=False)[0].flat()["zero_stage"] == 3
