"""Proves from a dense graph that a request's answer does not depend on who shares its batch.

`proof` follows the graph with `values` in the place of tensors, by the `rules` in one `table` of operators.
Sizes are `polynomials`, and `facts` has what is known of their symbols. docs/merging.md is the user's view.
"""
