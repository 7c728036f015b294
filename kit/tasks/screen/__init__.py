"""The desktop agent: a vision-language model sees a screenshot, and clicks or types."""
