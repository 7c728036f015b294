"""From rows to episodes: chat ids, grammars, two samplers that give the same completions, and rollouts."""
