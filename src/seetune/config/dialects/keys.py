"""LLaMA-Factory's, TRL's and transformers' keys that are not in our schema: renamed, noted or refused.

A key that enters the schema is no longer noted or refused, even if these tables still list it.
"""

from seetune.config.dialects import stage_names, trl
from seetune.config.dialects.reading import Refusal
from seetune.config.schema import SECTION_OF

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "image_dir": "media_dir",
    "new_special_tokens": "add_special_tokens",
    "no_cuda": "use_cpu",
    "eval_num_beams": "num_beams",
    "generation_num_beams": "num_beams",
    "swanlab_project": "project",
    "swanlab_run_name": "run_name",
    "swanlab_logdir": "logging_dir",
    **trl.RENAMED,
}

TRANSLATED = {
    "freeze_vision_tower": "Freezes the vision encoder, by setting `train_vision`. The default is true.",
    "freeze_multi_modal_projector": "Freezes the projector, by setting `train_projector`. The default is true.",
    "freeze_language_model": "Freezes the language model, by setting `train_language`. The default is false.",
    "train_mm_proj_only": "Trains only the projector, with all its weights.",
    "image_resolution": "Sets `image_max_pixels`. A value up to 4,096 is the length of a side, and is squared.",
    "video_resolution": "Sets `video_max_pixels`. A value up to 4,096 is the length of a side, and is squared.",
    "deepspeed": "A DeepSpeed JSON file, or a name such as `zero3_offload`. It sets `zero_stage` and `offload`.",
    "neat_packing": "Sets `packing`, in which rows never attend to each other.",
    "train_sampling_strategy": "The value `sequential` sets `disable_shuffling`. Grouping by length is refused.",
    "hub_strategy": "A push is always as with `end`. `every_save` gets a note, and pushing checkpoints is refused.",
    **stage_names.TRANSLATED,
    **trl.TRANSLATED,
}

OTHER_VALUES = {
    "export_device": {"cuda*": "auto", "gpu": "auto"},
    "flash_attn": {"true": "auto", "false": "auto", "flash_attention_2": "fa2", "flash_attention_3": "fa3"},
    "infer_dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
    "top_k": {"-1": "0"},
}
"""By key, the patterns of values that mean one of ours."""
ZERO_IS_UNSET = ("save_total_limit", "eval_steps")
"""For these keys, transformers' trainer takes zero and any number below it as unset."""

_NOTED = {
    **trl.NOTED,
    "a model's own code is never run": "trust_remote_code",
    "the planner recomputes as few layers as memory allows; memory_budget and recompute_layers steer it": """
        gradient_checkpointing disable_gradient_checkpointing""",
    "seetune has its own fast path and memory handling": """
        enable_liger_kernel use_liger_kernel liger_kernel_config use_unsloth use_unsloth_gc use_v1_kernels
        use_reentrant_gc gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        torch_compile_backend torch_compile_mode torch_empty_cache_steps low_cpu_mem_usage
        offload_folder use_cache use_kv_cache use_fast_tokenizer visual_inputs save_safetensors
        dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order
        dataloader_multiprocessing_context remove_unused_columns label_names length_column_name accelerator_config
        eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics prediction_loss_only
        include_for_metrics include_inputs_for_metrics skip_memory_metrics""",
    "norms and the loss are always computed in float32": "upcast_layernorm upcast_lmhead_output",
    "evaluation runs in the precision of training": "bf16_full_eval fp16_full_eval",
    "there is no padding, and loss_average decides how the loss is averaged": """
        ignore_pad_token_for_loss average_tokens_across_devices""",
    "rows are read from an index on disk, which is renewed whenever the data or its settings change": """
        streaming buffer_size tokenized_path preprocessing_batch_size data_shared_file_system""",
    "every rank runs the same collectives on any data, and stall_timeout ends a stuck run": """
        ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
        local_rank""",
    "NaN is always logged as NaN": "logging_nan_inf_filter",
    "tokens are always counted": """
        include_num_input_tokens_seen include_effective_tokens_per_second include_tokens_per_second""",
    "a checkpoint is always saved on SIGTERM, and resumes at its own place in the data": """
        enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint""",
    "metrics go to the console, to the output folder and to the trackers of report_to only": """
        log_level log_level_replica log_on_each_node disable_tqdm debug
        swanlab_lark_webhook_url swanlab_lark_secret trackio_space_id trackio_bucket_id trackio_static_space_id
        enable_torch_profiler profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps
        profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack profile_modules""",
    "an answer ends at its stop token or at max_new_tokens, and keeps its box tokens": """
        max_length generation_max_length generation_config skip_special_tokens""",
    "answers come from transformers; for another engine, export the model": """
        infer_backend vllm_maxlen vllm_gpu_util vllm_enforce_eager vllm_max_lora_rank vllm_config
        sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend""",
    "images are tiled as the checkpoint's own processor says": "image_do_pan_and_scan crop_to_patches",
    "a model is pushed once, when it is complete": "hub_always_push",
    "sound is not read": "use_audio_in_video audio_sampling_rate",
    "each rank quantizes onto its own device": "quantization_device_map",
    "it belongs to a feature that is switched off": f"""
        {stage_names.KEYS_OF_MISSING_STAGES} {trl.OF_MISSING_FEATURES}
        loraplus_lr_embedding pissa_iter pissa_convert module_dropout oft_rank oft_block_size oft_target
        export_quantization_dataset export_quantization_nsamples export_quantization_maxlen
        galore_target galore_rank galore_update_interval galore_scale galore_proj_type galore_layerwise
        apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj apollo_proj_type apollo_scale_type
        apollo_layerwise apollo_scale_front badam_mode badam_start_block badam_switch_mode badam_switch_interval
        badam_update_ratio badam_mask_mode badam_verbose asft_alpha eaft_alpha optim_target_modules
        fp8_backend fp8_enable_fsdp_float8_all_gather om_hub_token
        ray_run_name ray_storage_path ray_num_workers ray_init_kwargs resources_per_worker placement_strategy""",
}
NOTED = {key: reason for reason, keys in _NOTED.items() for key in keys.split() if key not in SECTION_OF}
"""These keys are accepted with a note, because they cannot change the trained weights."""
NOTED_PREFIXES = ("vllm_", "sglang_")
"""Any other key that starts so is noted as `use_vllm` is. Each release of the other tools adds some."""


_REFUSED = {
    **stage_names.REFUSED_KEYS,
    **trl.REFUSED,
    Refusal("remove the key; export with `--format gguf` and gguf_type, or quantize an export with llm-compressor"): """
        export_legacy_format export_quantization_bit""",
    Refusal("this optimizer is not supported; use optim: adamw_torch or sgd"): """
        use_galore use_apollo use_badam use_adam_mini use_muon optim_args adafactor""",
    Refusal("no stage has this change to the loss; remove the key"): """
        use_dft_loss use_asft_loss use_eaft_loss label_smoothing_factor neftune_noise_alpha""",
    Refusal("models train with the architecture and weights of their checkpoint; remove the key"): """
        use_llama_pro shift_attn mixture_of_depths train_from_scratch rope_scaling pissa_init""",
    Refusal("there is no 8-bit arithmetic; remove the key and use bf16: true"): "fp8",
    Refusal(
        "new tokens start near the mean embedding; list them under add_special_tokens"
    ): "new_special_tokens_config",
    Refusal("the template's own tokens must stay whole; remove the key"): "split_special_tokens",
    Refusal("new tokens start near the mean embedding; remove the key", ("noise_init",)): "init_special_tokens",
    Refusal("tools are written as the model's template says; remove the key", ("qwen", "qwen3_5")): "tool_format",
    Refusal("rows are packed, so sorting them by length gains nothing and biases the steps; remove the key"): """
        group_by_length sortish_sampler""",
    Refusal(
        "it would change the rows of a step; the planner fits the packs to the memory, so remove the key"
    ): "auto_find_batch_size",
    Refusal("the GPU attention kernels do not promise equal bits; remove the key"): "full_determinism",
    Refusal("only rank 0 writes the result; remove the key"): "save_on_each_node",
    Refusal("this back end is not supported; remove the key"): """
        fsdp fsdp_config parallelism_config use_mca use_kt use_megatron_bridge use_hyper_parallel""",
}
REFUSED = {key: refusal for refusal, keys in _REFUSED.items() for key in keys.split() if key not in SECTION_OF}
"""These keys would change the result in a way that seetune does not offer."""

KNOWN_KEYS = frozenset({*SECTION_OF, *RENAMED, *TRANSLATED, *NOTED, *REFUSED})


def why_noted(key: str) -> str | None:
    return NOTED.get(key) or (NOTED["use_vllm"] if key.startswith(NOTED_PREFIXES) else None)
