"""Two implementations of every kernel, `native` and `pure`, with the same signatures."""
