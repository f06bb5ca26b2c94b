"""model.gguf computes what the stock language model does. llama-server itself is the judge."""

import pytest
import torch
import transformers
from architectures.shapes import WINDOW
from factors import tiers
from gguf import GGUFReader, GGUFWriter
from gguf_seeing_toys import FAMILIES, make_checkpoint
from gguf_toys import (
    LINEAR,
    LLAMA3,
    PLAIN,
    TEXT_MODELS,
    YARN,
    converted,
    needs_server,
    served,
    text_config,
    text_toy,
)
from safetensors.torch import load_file, save_file

from seetune.commands.export.gguf.language import context_of, language_metadata
from seetune.commands.export.gguf.writer import read_back, write_gguf
from seetune.core.errors import ConfigError, NonFiniteError, ResourceError


def largest_difference(base, file):
    """Among the 20 likeliest tokens after prompts that are shorter and longer than the sliding windows."""
    config = transformers.AutoConfig.from_pretrained(base)
    auto = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(256, (6 * WINDOW,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = model(input_ids=ids[None]).logits[0].log_softmax(-1)
    differences = []
    with served(file) as server:
        for length in (5, 3 * WINDOW, len(ids)):
            request = {"n_predict": 1, "n_probs": 20, "cache_prompt": False, "grammar": "root ::= [a-z]+"}
            reply = server.ask("/completion", {"prompt": ids[:length].tolist()} | request)
            likeliest = reply["completion_probabilities"][0]["top_logprobs"]
            assert len(likeliest) == 20
            differences += [abs(one["logprob"] - wanted[length - 1, one["id"]].item()) for one in likeliest]
    return max(differences)


@needs_server
@pytest.mark.parametrize("name", tiers(["llama", "qwen3_5_moe_text", "gemma3_text"], TEXT_MODELS))
def test_a_text_model_gives_the_stock_log_probabilities(name, tmp_path):
    base = text_toy(name, tmp_path / "base")
    assert largest_difference(base, converted(base, tmp_path / "out")) < 0.01


@needs_server
@pytest.mark.parametrize("name", tiers([], FAMILIES))
def test_the_language_part_of_a_vision_model_gives_the_stock_log_probabilities(name, tmp_path):
    base = make_checkpoint(name, tmp_path / "base")
    assert largest_difference(base, converted(base, tmp_path / "out")) < 0.01


def rewrite(base, change):
    save_file(change(load_file(base / "model.safetensors")), base / "model.safetensors", {"format": "pt"})


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "tensor", "mistake"),
    [
        ("llama", "q_proj.weight", lambda rows: rows.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)),
        ("gemma3_text", "k_norm.weight", lambda weight: weight - 1),
        ("qwen3_5_text", "in_proj_a.weight", lambda rows: rows.roll(1, 0)),
        ("qwen3_5_text", "A_log", lambda values: values.roll(1, 0)),
    ],
)
def test_the_toys_show_a_wrong_tensor(name, tensor, mistake, tmp_path):
    base, other = text_toy(name, tmp_path / "base"), text_toy(name, tmp_path / "other")
    rewrite(other, lambda tensors: {key: mistake(one) if key.endswith(tensor) else one for key, one in tensors.items()})
    assert largest_difference(base, converted(other, tmp_path / "out")) > 0.02


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "lost"),
    [
        *((name, {"rope_parameters": PLAIN}) for name in ("llama", "yarn", "phi3", "partly turned")),
        ("gemma3_text", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": PLAIN}}),
        ("gemma2", {"sliding_window": 512}),
        ("gemma2", {"attn_logit_softcapping": 50.0}),
    ],
)
def test_the_toys_show_a_lost_setting(name, lost, tmp_path):
    base, other = text_toy(name, tmp_path / "base"), text_toy(name, tmp_path / "other", **lost)
    assert largest_difference(base, converted(other, tmp_path / "out")) > 0.05


def test_checkpoints_of_either_layout_give_the_same_file(tmp_path):
    """Qwen3-VL was published with its experts transposed. A draft head and a copy of a tied head may be there."""

    def as_published(tensors):
        head = {"lm_head.weight": tensors["model.language_model.embed_tokens.weight"].clone()}
        turned = {name: one.mT.contiguous() if ".experts." in name else one for name, one in tensors.items()}
        older = {name.replace("model.language_model.", "language_model.model."): one for name, one in turned.items()}
        return older | head | {"mtp.fc.weight": torch.ones(4, 4)}

    base = make_checkpoint("qwen3_vl_moe", tmp_path / "base")
    rewrite(base, lambda tensors: {name: one for name, one in tensors.items() if name != "lm_head.weight"})
    first = converted(base, tmp_path / "out").read_bytes()
    rewrite(base, as_published)
    assert converted(base, tmp_path / "out").read_bytes() == first


def test_a_tensor_without_a_place_is_refused(tmp_path):
    base = text_toy("qwen2", tmp_path / "base")
    rewrite(base, lambda tensors: tensors | {"model.layers.0.extra.weight": torch.ones(4)})
    with pytest.raises(ConfigError, match=r"no place for 1 .* model\.layers\.0\.extra\.weight"):
        converted(base, tmp_path / "out")


def keys_of(config):
    return {key.partition(".")[2]: one.value for key, one in language_metadata(config).kv_data[0].items()}


PUBLISHED = {
    "Qwen2-VL-7B-Instruct": ("qwen2vl", 128, 1e6, [16, 24, 24, 0], {"attention.head_count_kv": 4}),
    "Qwen2.5-VL-3B-Instruct": ("qwen2vl", 128, 1e6, [16, 24, 24, 0], {"context_length": 128000}),
    "Qwen3-VL-4B-Instruct": ("qwen3vl", 128, 5e6, [24, 20, 20, 0], {"n_deepstack_layers": 3}),
    "Qwen3-VL-32B-Instruct": ("qwen3vl", 128, 5e6, [24, 20, 20, 0], {"block_count": 64}),
    "Qwen3-VL-30B-A3B-Instruct": ("qwen3vlmoe", 128, 5e6, [24, 20, 20, 0], {"expert_count": 128}),
    "Qwen3.5-0.8B": ("qwen35", 64, 1e7, [11, 11, 10, 0], {"full_attention_interval": 4, "ssm.inner_size": 2048}),
    "Qwen3.5-35B-A3B": ("qwen35moe", 64, 1e7, [11, 11, 10, 0], {"expert_count": 256, "ssm.time_step_rank": 32}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name, reference_folder):
    *rope, others = PUBLISHED[name]
    names = "architecture", "rope.dimension_count", "rope.freq_base", "rope.dimension_sections"
    wanted = dict(zip(names, rope, strict=True)) | others
    keys = keys_of(transformers.AutoConfig.from_pretrained(reference_folder / "model-configs" / name))
    assert {key: keys[key] for key in wanted} == wanted


def test_a_gemma_3_config_that_leaves_out_its_defaults():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    keys = keys_of(transformers.Gemma3Config(text_config=text))
    assert (keys["rope.freq_base"], keys["rope.freq_base_swa"], keys["rope.scaling.factor"]) == (1e6, 1e4, 8)
    assert (keys["attention.key_length"], keys["attention.sliding_window_pattern"]) == (256, 6)


@pytest.mark.parametrize(
    ("name", "changes", "context"),
    [
        ("mistral", {}, 256),
        ("mistral", {"sliding_window": None}, 512),
        ("phi3", {}, 256),
        ("gemma2", {}, 512),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}, 64),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 2}, 512),
    ],
)
def test_the_context_ends_where_llama_cpp_would_compute_something_else(name, changes, context):
    config = text_config(name, **changes)
    assert keys_of(config)["context_length"] == context
    assert bool(context_of(config)[1]) == (context < 512)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen2", {"rope_parameters": LLAMA3}, "rope_type llama3"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("llama", {"hidden_act": "gelu"}, "activation gelu"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no experts"),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        (
            "qwen3_5_text",
            {"head_dim": 32, "rope_parameters": PLAIN | {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}},
            "mrope_section",
        ),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "softcapping"),
    ],
)
def test_settings_that_llama_cpp_would_ignore_are_refused(name, changes, named):
    with pytest.raises(ConfigError, match=f"llama.cpp cannot run .*{named}"):
        language_metadata(text_config(name, **changes))


def written(path, gguf_type, **tensors):
    return write_gguf(path, GGUFWriter(None, "llama"), tensors.items, gguf_type)


@pytest.mark.parametrize("gguf_type", ["f32", "f16", "bf16", "q8_0"])
def test_each_tensor_gets_a_type_that_holds_it(gguf_type, tmp_path):
    matrix = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    tensors = {"plain": matrix, "norm": matrix[0], "ffn_gate_inp": matrix, "narrow": matrix[:, :40]}
    result = written(tmp_path / "a", gguf_type, **tensors, huge=matrix * 1e8, tiny=matrix * 1e-9)
    own = gguf_type.upper()
    others = {"narrow": "F16" if own == "Q8_0" else own, "huge": "BF16" if own == "BF16" else "F32"}
    types = {one.name: one.tensor_type.name for one in GGUFReader(tmp_path / "a").tensors}
    assert types == {"plain": own, "tiny": own, "norm": "F32", "ffn_gate_inp": "F32"} | others
    assert result.fell_back == [name for name, kind in others.items() if kind != own]


def test_values_that_are_not_finite_are_refused(tmp_path):
    with pytest.raises(NonFiniteError, match="broken"):
        written(tmp_path / "a", "f16", broken=torch.tensor([[1.0, torch.nan]]))


@pytest.mark.parametrize("gguf_type", ["f16", "q8_0"])
def test_a_file_with_other_tensors_does_not_read_back(gguf_type, tmp_path):
    matrix = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    written(tmp_path / "a", gguf_type, one=matrix)
    nudged = matrix.clone()
    nudged[5, 7] += 0.05
    for tensors in ({"one": nudged}, {"one": matrix.view(12, 32)}, {"one": matrix, "two": matrix}, {}):
        with pytest.raises(ResourceError, match="does not read back"):
            read_back(tmp_path / "a", tensors.items)
