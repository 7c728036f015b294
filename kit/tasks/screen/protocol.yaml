# The vocabulary of actions, task files and Windows Agent Arena machines.

# What each kind of action needs. Coordinates are fractions of the screen, from its top left.
actions:
  click: [x, "y"]
  double_click: [x, "y"]
  right_click: [x, "y"]
  scroll: [x, "y"]
  type: [text]
  key: [key]
  wait: []
  done: []

# The fields of a task file, with their types.
task:
  name: text
  id: text
  domain: text
  setup: a list
  evaluate: a list
  combine: text
  max_steps: a whole number
  milestones: a list

# For each kind of check, the fields that it needs, and those that it may have.
checks:
  command: [{run: text, expect: text}, {match: text}]
  file: [{path: text}, {contains: text, exists: true or false}]
  python: [{code: text}, {}]
  screenshot: [{description: text}, {}]

# For each kind of set-up step that the kit turns into Python, its one parameter and that parameter's type.
steps:
  launch: [command, text or a list]
  execute: [command, text or a list]
  command: [command, text or a list]
  open: [path, text]
  sleep: [seconds, a number]
  download: [files, a list]

# Set-up steps for which a machine has a route, /setup/NAME.
routed_steps: [activate_window, change_wallpaper, clear_task_files, close_all, close_window, create_file, create_folder,
  recycle]

# What a machine runs for a check of a file. Notepad and PowerShell write UTF-16 as well as UTF-8.
file_check: |
  import os
  path, wanted = os.path.expandvars(os.path.expanduser({path!a})), {contains!a}
  if wanted is None or not os.path.isfile(path):
      print(wanted is None and os.path.exists(path))
  else:
      data = open(path, 'rb').read()
      text = data.decode('utf-16' if data[:2] in (b'\xff\xfe', b'\xfe\xff') else 'utf-8', 'replace')
      print(wanted in text.replace('\r\n', '\n'))
