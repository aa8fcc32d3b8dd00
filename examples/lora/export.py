"""Saves a run's adapter in PEFT's format, loads it back with PEFT alone, and lets it write."""

import sys
from pathlib import Path

from finetune import BASE, model
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

run = Path(sys.argv[1])
trained = model()
trained.load_state_dict(load_file(run / "model.safetensors"), strict=False)  # the adapters alone
trained.save_pretrained(run / "adapter")

loaded = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
tokenizer = AutoTokenizer.from_pretrained(BASE)
prompt = tokenizer("Return the", return_tensors="pt")
tokens = loaded.generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
