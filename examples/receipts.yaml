# JSON: SmolVLM learns to read three fields from receipts. examples/receipts.py draws them.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: saves/receipts-data
eval_dataset: saves/receipts-data  # its test split
prompt: <image>Read the shop, the date and the total.
output_dir: saves/receipts

image_size: 384
learning_rate: 1.0e-3
warmup_steps: 3
num_train_epochs: 2
do_eval: false  # `seetune eval` does it afterwards, beside the base model and the controls

max_new_tokens: 60
per_device_eval_batch_size: 25
