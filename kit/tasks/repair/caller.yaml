# Runs in the sandbox, beside the model's files. {tests} is the JSON of the calls to make.
|
  import contextlib, importlib, json, os

  def answer(module, function, arguments):
      try:
          value = getattr(importlib.import_module(module), function)(*arguments)
          return ["gave", json.loads(json.dumps(value))]
      except Exception as error:
          return ["raised", f"{{type(error).__name__}}: {{error}}"[:120]]

  with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
      answers = [[answer(module, name, call) for call in calls] for module, name, calls in json.loads({tests!r})]
  print(json.dumps(answers))
