"""A user's shifts."""

import torch


def negated(input, target, client):
    return -input, (target + client) % 3


def speckled(input, target, client):
    return input + torch.rand_like(input), target


def backwards(input, target, client):
    return {"b": input["b"] + 1, "a": input["a"].flip(0)}, target


def cropped(input, target, client):
    return input[..., 1:], target


def input_alone(input, target, client):
    return input


def relabelled_too_high(input, target, client):
    return input, 99


def broken(input, target, client):
    raise KeyError("no such thing")
