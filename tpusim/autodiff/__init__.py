"""Reverse-mode differentiation of a graph, with no JAX.

`markers` has what a program can say about its own gradient, `vjp_rules` has each op's rule, and
`reverse_mode` applies them.
"""
