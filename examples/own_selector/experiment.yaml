rounds: 20
partition: {kind: dirichlet, clients: 30}
cohort: {size: 5, sampling: "fair:least_seen", args: {clients: 30}}
