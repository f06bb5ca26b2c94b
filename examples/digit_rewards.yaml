# SmolVLM learns the demo's digits from rewards alone. examples/digit_rewards.py writes them, and has the rewards.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: saves/demo/data/train.jsonl
eval_dataset: saves/demo/data/test.jsonl
output_dir: saves/digit-rewards

stage: grpo
reward_funcs:
  - examples/digit_rewards.py:right_digit
  - examples/digit_rewards.py:any_digit
reward_weights: [1, 0]  # the second is only logged. The control has 0,1
num_generations: 16
max_completion_length: 3

image_size: 256
learning_rate: 4.0e-4
warmup_steps: 3
max_steps: 20
eval_on_start: true
