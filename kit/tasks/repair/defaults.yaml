# The system prompts. The model's chat template adds the tools.
prompts:
  tools: |-
    Mend this Python project until its tests pass. The docstrings are right; the code has faults.
    Each turn, say in a sentence or two what is wrong, then call a tool. Only edit_file changes the code.
    The tests are hidden, and try many inputs.
  easy: |-
    Fix the bug.

# Above the easy level. An episode has up to eight turns, so this is about an hour of a T4's counted work.
settings:
  # Enough for the procedure. Any longer, and the training programs' faults are known by heart: no group then differs.
  warm_start: 12
  steps: 18
  group_size: 4
  prompts_per_step: 8
  config: {learning_rate: 1.0e-4}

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
