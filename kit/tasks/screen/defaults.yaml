# The text beside the screenshot, for each form of reply and for the easy level.
prompts:
  text: |-
    You work a computer, and this is its screen. Take the one next action towards the goal.
    x and y are fractions of the screen, with two decimals: x from 0 at the left to 1 at the right, and y from 0 at the top to 1 at the bottom. Aim at the middle of things. Click a field before you type in it.
    Goal: {goal}
    Your actions so far: {history}
    Reply in two lines:
    Thought: one short sentence
    Action: CLICK(x=0.35, y=0.42), DOUBLE_CLICK(x, y), RIGHT_CLICK(x, y), SCROLL(x, y), TYPE(text="..."), KEY(key="ctrl+s"), WAIT(), or DONE() once the goal is met
  json: |-
    You work a computer, and this is its screen. Take the one next action towards the goal.
    x and y are fractions of the screen, with two decimals: x from 0 at the left to 1 at the right, and y from 0 at the top to 1 at the bottom. Aim at the middle of things. Click a field before you type in it.
    Goal: {goal}
    Your actions so far: {history}
    Reply with JSON alone, such as {"reasoning": "one short sentence", "type": "click", "x": 0.35, "y": 0.42}. The types are click, double_click, right_click and scroll (with x and y), type (with text), key (with key, such as "ctrl+s"), wait, and done once the goal is met.
  easy: |-
    {goal} Is it at the left, right, top or bottom?

settings:
  group_size: 8
  prompts_per_step: 2
  config: {temperature: 0.7}

# For a model under a billion parameters. The supervised steps teach the reply's form, which under a grammar the
# model would never have to write by itself. Above the easy level they also teach it to aim.
small_settings:
  warm_start: 300
  steps: 15
  prompts_per_step: 8
  config: {temperature: 0.7, learning_rate: 3.0e-5}

small_easy_settings:
  warm_start: 30
  steps: 60
  group_size: 16
  prompts_per_step: 8
  choice_entropy: 0.3
  config: {learning_rate: 4.0e-4, adam_beta1: 0.7}
