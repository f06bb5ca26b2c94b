# The whole language model trains, with weights, gradients and optimizer state sharded over the GPUs.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
dataset: mllm_demo,identity,alpaca_en_demo
output_dir: saves/qwen2_5_vl-3b/full

finetuning_type: full
deepspeed: examples/deepspeed/ds_z3_config.json

image_max_pixels: 262144
cutoff_len: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.1

logging_steps: 10
save_steps: 100
save_total_limit: 2
