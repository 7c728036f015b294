# How to play on debug-env's own server: options of `kit.connect`.

instructions: |-
  Mend the Python project until its tests pass.
  Each turn, reply with one JSON object: {"tool": "...", "args": {...}}. The tools are list_files, read_file, edit_file, run_tests.
  read_file takes "path". edit_file takes "path" and the whole new "content".
grammar:
  type: object
  properties:
    tool: {enum: [list_files, read_file, edit_file, run_tests]}
    args:
      type: object
      properties: {path: {type: string}, content: {type: string}}
      additionalProperties: false
  required: [tool, args]
  additionalProperties: false
curriculum: true
reward: last
# It ends an episode only for a full fix, whose reward falls with each step taken.
success: done
# Its logs hold timings, so no replay would match.
replay: false
max_turns: 15
max_new_tokens: 768
