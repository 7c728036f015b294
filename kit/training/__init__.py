"""From episodes to gradients: advantages, log-probabilities, the TRL trainer and the job around it."""
