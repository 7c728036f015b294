# The system prompts. The model's chat template adds the tools.
prompts:
  tools: |-
    Mend this Python project until its tests pass. The docstrings are right; the code has faults.
    Each turn, say in a sentence or two what is wrong, then call a tool. Only edit_file changes the code.
    The tests are hidden, and try many inputs.
  easy: |-
    Fix the bug.

# Above the easy level. With a 3B model a step of GRPO is up to a minute of a T4's counted work.
settings:
  warm_start: 100
  steps: 16
  group_size: 4
  prompts_per_step: 8
  # Half of an edit's advantage is its own.
  alpha: 0.5

# For a model under a billion parameters, at the easy level.
small_settings:
  steps: 70
  # Three candidates need no large group.
  group_size: 8
  prompts_per_step: 16
  choice_entropy: 0.3
  # The grammar names the faulty operation, which an exported model must find by itself.
  format_weight: 2.0
  config: {learning_rate: 1.0e-3, adam_beta1: 0.7}
