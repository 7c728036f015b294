"""What leaves a run: the merged model, and its GGUF file."""
