# The system prompts, for reading a chunk and for answering.
prompts:
  read: |-
    You read a long text one chunk at a time, to answer a question. You will not see a chunk again: you will answer from your memory alone, and it holds {memory_size} characters.
    Reply in exactly this form:
    <why>one short sentence</why><check>yes or no</check><update>the new memory</update><next>continue or end</next>
    Check yes if this chunk holds a fact that the answer needs. The update then replaces the memory, so repeat in it what you still need. Otherwise check no, and leave the update empty.
    Say end as soon as the memory is enough to answer, and continue until then.
  answer: |-
    Answer the question from the memory. Put the answer alone, in a few words, in \boxed{}.
easy_prompts:
  read: |-
    Does the chunk answer the question?
  answer: |-
    Answer from the memory.

rewards:
  update_right: 1.0
  update_wrong: -1.0
  exit_early: -0.75
  exit_exact: 0.0
  exit_late: -0.5
  format: 1.0
  outcome: 1.0

# GRU-Mem's advantages: blended, and not divided by the group's deviation.
settings:
  steps: 30
  alpha: 0.9
  config: {scale_rewards: none}

# For a model under a billion parameters.
small_settings:
  alpha: 0.9
  steps: 80
  group_size: 32
  prompts_per_step: 6
  # The entropy bonus keeps both gates in play until the model can read the chunk.
  choice_entropy: 0.3
  format_weight: 0.2
  config: {scale_rewards: none, learning_rate: 5.0e-4, adam_beta1: 0.7}
