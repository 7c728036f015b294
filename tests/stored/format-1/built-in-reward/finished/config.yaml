# To repeat this run: python -m kit train file.py:name --config config.yaml
format: 1
model: TINY_MODEL
steps: 4
seed: 0
warm_start: 0
choice_entropy: 0.0
format_weight: 0.5
alpha: 0.9
log_episodes: sample
load_in_4bit: false
lora_rank: 1
group_size: 4
prompts_per_step: 2
config: {}
