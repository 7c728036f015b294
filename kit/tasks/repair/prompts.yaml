# The system prompts.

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
