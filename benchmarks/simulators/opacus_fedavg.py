"""FedAvg with example-level privacy, as a loop over clients around Opacus, on both cores."""

import warnings

import torch
import workloads
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--mode", choices=["hooks", "ghost"], default="ghost")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")

    model, criterion = workloads.make_model(w.model), torch.nn.CrossEntropyLoss()
    private, optimizer, *rest = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=workloads.LR),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(*workloads.shard(w, 0)), w.batch),
        noise_multiplier=workloads.NOISE_MULTIPLIER,
        max_grad_norm=workloads.EXAMPLE_CLIP,
        grad_sample_mode=args.mode,
    )
    criterion = rest[0] if args.mode == "ghost" else criterion
    weights = {k: v.clone() for k, v in model.state_dict().items()}
    for rnd in range(1, args.rounds + 1):
        total = {k: torch.zeros_like(v) for k, v in weights.items()}
        for client in workloads.cohort(w, rnd):
            model.load_state_dict(weights)
            x, y = workloads.shard(w, client)
            for _ in range(w.steps):
                drawn = torch.rand(len(y)) < w.batch / len(y)
                optimizer.zero_grad()
                criterion(private(x[drawn]), y[drawn]).backward()
                optimizer.step()
            for k, v in model.state_dict().items():
                total[k] += v
        weights = {k: v / w.per_round for k, v in total.items()}
        meter.round_done()
    model.load_state_dict(weights)
    meter.report("opacus", args, model)


if __name__ == "__main__":
    main()
