# LoRA on the tower and the language model, with text, images and video in one run.
model_name_or_path: Qwen/Qwen2-VL-7B-Instruct
dataset: mllm_demo,identity,mllm_video_demo
eval_dataset: mllm_demo
output_dir: saves/qwen2_vl-7b/lora

finetuning_type: lora
freeze_vision_tower: false

cutoff_len: 8192
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
learning_rate: 1.0e-4
num_train_epochs: 10
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 10
