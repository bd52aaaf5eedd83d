"""Uses a trained run: exports it, scores raw rows, recommends items, and writes out its vectors.

`served_model` is the one way from raw values to scores. `Predictor` gives it requests from Python, and the
commands `predict` and `recommend` give it files.
"""
