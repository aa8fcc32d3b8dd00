"""Teaches distilgpt2 to write docstrings, through LoRA adapters. Each client is a Python module."""

import importlib
import inspect

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
MODULES = ["asyncio", "decimal", "mailbox", "tarfile"]


def model(dtype="float32"):
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=dtype), adapters)


def docstrings(name):
    classes = inspect.getmembers(importlib.import_module(name), inspect.isclass)
    methods = (value for _, kind in classes for value in vars(kind).values() if callable(value))
    return sorted({" ".join(method.__doc__.split()) for method in methods if method.__doc__})


def datasets(length=32):
    """A list of examples for each client. Batches are padded, and padding has the label -100."""
    tokenizer = AutoTokenizer.from_pretrained(BASE)

    def example(text):
        tokens = tokenizer(text, max_length=length, truncation=True)
        return {**tokens, "labels": tokens.input_ids}

    return [[example(text) for text in docstrings(name)] for name in MODULES], None
