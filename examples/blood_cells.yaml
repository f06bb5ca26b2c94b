# Boxes: SmolVLM learns to find white blood cells. docs/walkthrough.md says where the Pascal VOC folder comes from.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: saves/bccd/BCCD
classes: WBC
prompt: <image>Find the white blood cells.
output_dir: saves/cells

image_size: 256
augment: hflip,vflip,crop=0.3,scale  # with flips alone, it learns the 205 pictures by heart
train_projector: full
lora_rank: 16
learning_rate: 1.0e-3
projector_learning_rate: 3.0e-4
warmup_steps: 10
max_steps: 700

eval_strategy: steps  # on the folder's validation split
eval_steps: 100
save_steps: 100
save_total_limit: 2
metric_for_best_model: box_f1
load_best_model_at_end: true

max_new_tokens: 48
per_device_eval_batch_size: 30
