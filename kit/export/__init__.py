"""What leaves a run: the merged model, its GGUF file and its model card."""
