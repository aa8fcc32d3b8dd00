"""How much memory a second Ray worker adds to a LoRA job. It needs transformers and peft.

A worker also costs its process and its activations. The process is measured on a GPT-2 with next
to no weights, and batches of four tokens leave next to no activations.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from measuring import table

JOB = Path(__file__).resolve().parent / "lora"
BRIEF = "rounds=1 execution.device=cpu evaluation.train_examples=4 data.test_fraction=0"
BRIEF += " execution.backend=ray"
FEW_TOKENS = "data.args.length=4 local.batch_size=1 algorithm.probe_batch_size=1"
CASES = {
    "a tiny GPT-2": ("tiny", FEW_TOKENS),
    "distilgpt2": ("float32", FEW_TOKENS),
    "distilgpt2, given as an object": ("object", FEW_TOKENS),
    "distilgpt2 in bfloat16": ("bfloat16", f"{FEW_TOKENS} execution.precision=bfloat16"),
    "distilgpt2, with the job's batches": ("float32", ""),
}


def tiny():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1)), adapters)


def measure(kind, words):
    """Returns the PSS of all the processes and the size of the frozen weights, in MiB."""
    import psutil

    from auxfed import Experiment, simulate

    sys.path.insert(0, str(JOB))
    import finetune

    me, memory = psutil.Process(), []

    def round_done(record):
        memory.extend(p.memory_full_info().pss for p in [me, *me.children(recursive=True)])

    model = finetune.model() if kind == "object" else partial(finetune.model, kind)
    experiment = Experiment.from_file(JOB / "experiment.yaml").override(words.split())
    result = simulate(
        experiment, model=tiny if kind == "tiny" else model, callbacks=[round_done], progress=False
    )
    frozen = sum(p.nbytes for p in result.model.parameters() if not p.requires_grad)
    return sum(memory) / 2**20, frozen / 2**20


def main():
    def in_a_process(kind, words):
        printed = subprocess.check_output([sys.executable, __file__, kind, words], text=True)
        return [*map(float, printed.split()[-2:])]

    rows, process = [], None
    for name, (kind, words) in CASES.items():
        (one, frozen), (two, _) = (
            in_a_process(kind, f"{BRIEF} {words} execution.workers={workers}") for workers in (1, 2)
        )
        process = process or two - one
        rows.append([name, *(f"{n:,.0f}" for n in (frozen, one, two - one, two - one - process))])
    header = ["model", "frozen weights", "one worker", "a second adds", "beyond its process"]
    table("MiB, as PSS over all processes", header, rows)


if __name__ == "__main__":
    print(*measure(*sys.argv[1:])) if sys.argv[1:] else main()
