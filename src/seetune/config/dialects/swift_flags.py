"""The flags of ms-swift's training commands, as of its release 4: renamed, translated, noted or refused."""

from seetune.config.dialects import swift_stages
from seetune.config.dialects.reading import OFF, Refusal

SIGN = "model"
"""The flag that marks settings as those of ms-swift."""
NO_PUSH_TO_MODELSCOPE = "ms-swift would push to ModelScope, and seetune pushes only to Hugging Face; add --use_hf true"
RENAMED = {
    "model": "model_name_or_path",
    "train_type": "tuner_type",
    "adapters": "adapter_name_or_path",
    "val_dataset": "eval_dataset",
    "max_length": "cutoff_len",
    "dataset_num_proc": "preprocessing_num_workers",
    "interleave_prob": "interleave_probs",
    "freeze_vit": "freeze_vision_tower",
    "freeze_aligner": "freeze_multi_modal_projector",
    "freeze_llm": "freeze_language_model",
    "vit_lr": "vision_learning_rate",
    "aligner_lr": "projector_learning_rate",
    "lorap_lr_ratio": "loraplus_lr_ratio",
    "router_aux_loss_coef": "moe_aux_loss_coef",
    "early_stop_interval": "early_stopping_steps",
    "quant_method": "quantization_method",
    "quant_bits": "quantization_bit",
    "bnb_4bit_quant_type": "quantization_type",
    "bnb_4bit_use_double_quant": "double_quantization",
    "swanlab_token": "swanlab_api_key",
    "swanlab_exp_name": "run_name",
    "ref_adapters": "ref_model_adapters",
    **swift_stages.RENAMED,
}
TRANSLATED = {
    *("tuner_type", "target_modules", "modules_to_save", "torch_dtype", "attn_impl", "fsdp", "use_hf", "hub_token"),
    *("system", "new_special_tokens", "loss_scale", "disable_ignore_empty_think", "norm_bbox", "max_pixels"),
    *("max_model_len", "packing_length", "truncation_strategy", "strict", "columns", "split_dataset_ratio"),
    *("stopping_strategy", "dataset_shuffle", "train_dataloader_shuffle", "add_version", "model_kwargs", "env"),
    *swift_stages.TRANSLATED,
}
LISTS = {
    *("dataset", "val_dataset", "cached_dataset", "cached_val_dataset", "interleave_prob", "custom_dataset_info"),
    *("adapters", "ref_adapters", "target_modules", "target_parameters", "modules_to_save", "new_special_tokens"),
    *("freeze_parameters", "trainable_parameters", "galore_target_modules", "reft_layers", "report_to", "label_names"),
    *("model_name", "model_author", "external_plugins", "custom_register_path", "callbacks", "stop_words"),
    *("eval_dataset", "include_for_metrics", *swift_stages.LISTS.split()),
}
"""These flags take several values, with spaces between them."""

_NOTED = {
    **swift_stages.NOTED,
    "the checkpoint's own config and chat template are used": """
        model_type ref_model_type template template_backend local_repo_path check_model""",
    "seetune has its own fast path and memory handling": """
        experts_impl vit_gradient_checkpointing use_logits_to_keep device_map max_memory tuner_backend use_swift_lora
        sequence_parallel_size deepspeed_autotp_size zero_hpz_partition_size
        is_binary_loss_scale enable_npu_model_patch""",
    "rows are always packed, and never see each other": """
        padding_free padding_side packing_num_proc packing_strategy packing_cache group_by_length""",
    "rows are read from an index on disk, which is renewed whenever the data or its settings change": """
        load_from_cache_file lazy_tokenize shuffle_buffer_size download_mode val_dataset_shuffle""",
    "it is for ms-swift's self-cognition set": "model_name model_author",
    "`seetune check` shows which field is read as what, and --columns decides": "disable_auto_column_mapping",
    "adapters are float32, and quantized layers compute in the run's precision": """
        lora_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage""",
    "it is for ms-swift's inference, and training does not read it": """
        enable_thinking response_prefix stream stop_words logprobs top_logprobs structured_outputs_regex""",
    "the result lies in the output folder itself, as safetensors": """
        create_checkpoint_symlink safe_serialization max_shard_size use_flash_ckpt""",
    "predict_with_generate and compute_accuracy choose the metrics, and eval_on_each_dataset splits them": """
        acc_strategy eval_metric metric enable_channel_loss channels""",
    "an unknown flag is always an error": "ignore_args_error",
    "nobody is notified": """
        swanlab_notification_method swanlab_webhook_url swanlab_secret swanlab_sender_email swanlab_receiver_email
        swanlab_smtp_server swanlab_smtp_port swanlab_email_language""",
    "it belongs to a feature that is switched off": f"""
        num_labels problem_type mrl_dims hqq_axis ray_exp_name device_groups lisa_step_interval
        eval_dataset_args eval_limit eval_generation_config extra_eval_args
        lora_ga_batch_size lora_ga_iters lora_ga_max_length lora_ga_direction lora_ga_scale lora_ga_stable_gamma
        fourier_n_frequency fourier_scaling boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout
        vera_rank vera_projection_prng_key vera_dropout vera_d_initial adapter_act adapter_length
        adalora_target_r adalora_init_r adalora_tinit adalora_tfinal adalora_deltat adalora_beta1 adalora_beta2
        adalora_orth_reg_weight llamapro_num_new_blocks llamapro_num_groups
        reft_layer_key reft_layers reft_rank reft_intervention_type reft_args
        galore_target_modules galore_update_proj_gap galore_optim_per_parameter galore_with_embedding
        galore_quantization galore_proj_quant galore_proj_bits galore_proj_group_size galore_cos_threshold
        galore_gamma_proj galore_queue_size
        {swift_stages.OF_MISSING_FEATURES}""",
}
NOTED = {flag: reason for reason, flags in _NOTED.items() for flag in flags.split()}

_ON = ("true", "1")
_REFUSED = {
    **swift_stages.REFUSED,
    Refusal("models learn to write answers, and get no other head", ("causal_lm",)): "task_type",
    Refusal("rows are written with the model's chat template; remove the flag", _ON): "add_non_thinking_prefix",
    Refusal("rows are written with the chat template; `seetune pt` learns plain texts", _ON): "use_chat_template",
    Refusal("tools are written as the model's template says; remove the flag", ("hermes", "qwen3_5")): "agent_template",
    Refusal("ms-swift's plug-ins cannot run here; remove the flag"): "custom_register_path callbacks",
    Refusal("a plug-in can only add rewards, for --rlhf_type grpo; remove the flag"): "external_plugins",
    Refusal("name the data files themselves under --dataset and --val_dataset"): """
        cached_dataset cached_val_dataset custom_dataset_info""",
    Refusal("args.json is not read; give its flags on the command line"): "load_args load_data_args",
    Refusal("name the layers under --target_modules, where `experts` stands for the routed experts"): """
        target_regex target_parameters""",
    Refusal(
        "choose the parts with --freeze_vit, --freeze_aligner and --freeze_llm, add modules with --modules_to_save, "
        "or train some layers with --finetuning_type freeze"
    ): """
        freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters
        trainable_parameters_regex lisa_activated_layers""",
    Refusal("biases do not train beside LoRA; remove the flag"): "lora_bias",
    Refusal("adapters start as PEFT's do by default; remove the flag", _ON): "init_weights",
    Refusal("models train with the weights of their checkpoint; remove the flag"): "init_strategy",
    Refusal("this optimizer is not supported; remove the flag", (*OFF, "default", "multimodal", "lorap")): "optimizer",
    Refusal("there is one loss, without weights; remove the flag"): "enable_dft_loss loss_weights",
    Refusal("use --num_train_epochs, without --max_steps"): "max_epochs",
    Refusal("to start from a checkpoint's weights, name it as --adapters or --model"): "resume_only_model",
    Refusal("EvalScope is not run; evaluate on --val_dataset"): "eval_use_evalscope",
    Refusal("the reference is taken at --model_revision; name a folder as --ref_model"): "ref_model_revision",
    Refusal("Ray is not supported; set NNODES, NODE_RANK and MASTER_ADDR"): "use_ray",
}
REFUSED = {flag: refusal for refusal, flags in _REFUSED.items() for flag in flags.split()}
FLAGS = frozenset({*RENAMED, *TRANSLATED, *NOTED, *REFUSED})
