# Classes: SmolVLM learns Fashion-MNIST. examples/fashion_mnist.py writes the folders.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: saves/fashion-data
eval_dataset: saves/fashion-data  # its test split
output_dir: saves/fashion

image_size: 256
learning_rate: 1.0e-3
warmup_steps: 3
num_train_epochs: 2
do_eval: false  # `seetune eval` does it afterwards, beside the base model and the controls

max_new_tokens: 10
per_device_eval_batch_size: 20
