# The system prompts.
prompts:
  tools: |-
    Mend this Python project until its tests pass. The docstrings are right; the code has faults.
    Each turn, say in a sentence or two what is wrong, then make exactly one call, as JSON:
    {"tool": "list_files", "args": {}}
    {"tool": "read_file", "args": {"path": "main.py"}}
    {"tool": "edit_file", "args": {"path": "main.py", "old": "text that occurs once", "new": "its replacement"}}
    {"tool": "run_tests", "args": {}}
    edit_file also takes "content", the whole new file, in place of "old" and "new".
    The tests are hidden, and try many inputs. run_tests shows one failing call of each function.
  easy: |-
    Fix the bug.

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
