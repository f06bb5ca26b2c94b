# Only the projector trains. Rows without media cannot teach it, so they are left out and counted.
model_name_or_path: Qwen/Qwen2-VL-7B-Instruct
dataset: mllm_demo,identity
output_dir: saves/qwen2_vl-7b/projector

train_vision: frozen
train_projector: full
train_language: frozen
deepspeed: examples/deepspeed/ds_z2_config.json

cutoff_len: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.1

val_size: 0.1
eval_strategy: epoch
logging_steps: 10
