"""The flags of Qwen-VL's finetune.py."""

import pytest

import seetune
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.llamafactory import resolve


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_r many", "--lora_r: 'many' is not allowed"),
        ("--fix_vit maybe", "--fix_vit: 'maybe' is not allowed"),
        ("--fix_vti False", "Did you mean 'fix_vit'"),
        ("--q_lora", "needs --use_lora"),
        ("--use_lora --lora_bias all", "--lora_bias all is refused"),
        ("--model_max_length 9 --cutoff_len 9", "mean the same"),
        ("--tune_mm_llm True", "read only beside --dataset_use"),
    ],
)
def test_errors_name_the_users_own_flag(flags, message):
    with pytest.raises(seetune.ConfigError, match=message):
        resolve(merge(*split_arguments(f"--model_name_or_path m --data_path d.json {flags}".split())))
