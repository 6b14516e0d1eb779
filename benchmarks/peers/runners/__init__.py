"""Each module has `build(base_url, model, functions)`, which returns two async functions from a prompt to
the answer: a plain run, and a streamed one that joins its deltas."""
