"""Captures one client's forward and backward pass as a graph, and runs it for many clients.

`recorder` makes a `graph`, `program` runs it through `rules`, and `rowwise` proves that its
examples don't meet.
"""
