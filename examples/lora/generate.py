"""Lets an exported adapter write. It needs PEFT, and nothing of auxfed."""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

folder = sys.argv[1]
model = AutoPeftModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)

torch.manual_seed(0)
prompt = tokenizer("%\nA computer is", return_tensors="pt")
tokens = model.generate(
    **prompt, max_new_tokens=48, do_sample=True, top_k=20, pad_token_id=tokenizer.eos_token_id
)
print(tokenizer.decode(tokens[0]))
