# LoRA on the language model, and the projector in full at its own rate. Both are saved in the adapter.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
dataset: mllm_demo,identity
output_dir: saves/qwen2_5_vl-3b/lora

train_projector: full
train_language: lora

per_device_train_batch_size: 2
learning_rate: 1.0e-4
projector_learning_rate: 1.0e-5
logging_steps: 10
