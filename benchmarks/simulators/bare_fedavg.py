"""FedAvg as a plain single-process PyTorch loop."""

import torch
import workloads


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()
    torch.set_num_threads(args.threads)

    model = workloads.make_model(w.model)
    weights = {k: v.clone() for k, v in model.state_dict().items()}
    for rnd in range(1, args.rounds + 1):
        total, examples = {k: torch.zeros_like(v) for k, v in weights.items()}, 0
        for client in workloads.cohort(w, rnd):
            model.load_state_dict(weights)
            n = workloads.train(model, w, rnd, client)
            for k, v in model.state_dict().items():
                total[k].add_(v, alpha=n)
            examples += n
        weights = {k: (v / examples).to(v.dtype) for k, v in total.items()}
        model.load_state_dict(weights)
        meter.round_done(model if args.evaluate else None)
    meter.report("bare", args, model)


if __name__ == "__main__":
    main()
