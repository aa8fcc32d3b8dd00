# Teaches distilgpt2 to write fortunes, through LoRA adapters. Each client has one topic.
#
#   sudo apt install fortunes && pip install '.[language]'
#   auxfed run examples/lora/experiment.yaml --out runs/lora
#   auxfed export runs/lora --format hf --out runs/lora-adapter
#   python examples/lora/generate.py runs/lora-adapter
rounds: 6
data:
  source: text
  path: /usr/share/games/fortunes
  args: {tokenizer: distilbert/distilgpt2, length: 64, include: [computers, law, science, work]}
  test_fraction: 0.01
model:
  name: causal_lm
  args: {pretrained: distilbert/distilgpt2, lora: {r: 8, target_modules: [c_attn]}}
  save: trainable
algorithm: {name: fedavg}
lora: {aggregate: svd, ranks: [8, 4]}
local: {steps: 4, batch_size: 4, optimizer: adamw, lr: 0.003}
evaluation: {every: 3, train_examples: 8}
