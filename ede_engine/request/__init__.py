"""A whole request in one native call: input checks, steps, trees, the label rule, near-ties and the guard.

The predictor and compiled libraries run the same kernel, `kernel.run_request`.
"""
