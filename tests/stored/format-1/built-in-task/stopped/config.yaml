# To repeat this run: python -m kit train --config config.yaml
format: 1
task: ad-review
task_options:
  level: easy
  test_cases: 2
model: TINY_MODEL
steps: 4
seed: 0
warm_start: 0
choice_entropy: 0.5
format_weight: 0.5
alpha: 0.9
log_episodes: sample
load_in_4bit: false
lora_rank: 1
group_size: 32
prompts_per_step: 2
config:
  learning_rate: 0.0005
  adam_beta1: 0.7
