# The system prompts.
prompts:
  tool: |-
    Solve the problem. Reason briefly, and let Python do the calculating: write code between <tool_call> and </tool_call>, and what it prints comes back in an output block. Variables last from one call to the next. You have math, fractions, numpy and sympy. End with the final answer in \boxed{}.

    For example, asked what 37 boxes of 144 pens leave over when shared among 25 people:
    First the total, then the remainder.
    <tool_call>
    pens = 37 * 144
    print(pens % 25)
    </tool_call>
    ```output
    3
    ```
    They leave \boxed{3}.
  no_tool: |-
    Solve the problem. Reason briefly, step by step. End with the final answer in \boxed{}.
  easy: |-
    Solve the problem.

# For the generated problems above the easy level, which the supervised stage has largely taught.
settings:
  steps: 30

# For a model under a billion parameters, at the easy level.
small_settings:
  steps: 40
  group_size: 8
  prompts_per_step: 8
  # Low, because it also rewards variety in the answer's digits.
  choice_entropy: 0.04
  config: {learning_rate: 4.0e-4, adam_beta1: 0.7}
