rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: only a run that should be finishing rounds is stalled
    interval: 1m
    input_series:
      - {series: 'auxfed_running{run="stuck"}', values: 1x10}
      - {series: 'auxfed_round_age_seconds{run="stuck"}', values: 0+60x10}
      - {series: 'auxfed_round_duration_seconds{run="stuck"}', values: 2x10}
      - {series: 'auxfed_running{run="slow"}', values: 1x10}
      - {series: 'auxfed_round_age_seconds{run="slow"}', values: 0+60x10}
      - {series: 'auxfed_round_duration_seconds{run="slow"}', values: 900x10}
      - {series: 'auxfed_running{run="done"}', values: 1 0x9}
      - {series: 'auxfed_round_age_seconds{run="done"}', values: 0+60x10}
      - {series: 'auxfed_running{run="done and gone"}', values: 1 0 stale}
      - {series: 'auxfed_running{run="vanished"}', values: 1 1 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: AuxfedRunStalled}
      - eval_time: 8m
        alertname: AuxfedRunStalled
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations: {summary: stuck has stopped finishing rounds.}
          - exp_labels: {run: vanished, severity: critical}
            exp_annotations: {summary: vanished has stopped finishing rounds.}

  - name: a loss that stays high is diverging, and one spike isn't
    interval: 1m
    input_series:
      - {series: 'auxfed_train_loss{run="rising"}', values: 2 1 0.5 1 2 4 8 16}
      - {series: 'auxfed_train_loss{run="spike"}', values: 2 1 0.5 0.5 0.4 0.4 0.4 9}
      - {series: 'auxfed_diverged{run="ended"}', values: 0 0 0 0 0 1 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: AuxfedLossDiverging}
      - eval_time: 7m
        alertname: AuxfedLossDiverging
        exp_alerts:
          - exp_labels: {run: rising, severity: warning}
            exp_annotations: {summary: The loss of rising is diverging. Lower local.lr.}
          - exp_labels: {run: ended, severity: warning}
            exp_annotations: {summary: The loss of ended is diverging. Lower local.lr.}

  - name: workers are lost when chunks run again, or when the pool shrinks under a live run
    interval: 1m
    input_series:
      - {series: 'auxfed_retries_total{run="retried"}', values: 0 0 0 2x5}
      - {series: 'auxfed_workers{run="shrunk"}', values: 4 4 4 2x5}
      - {series: 'auxfed_running{run="shrunk"}', values: 1x8}
      - {series: 'auxfed_workers{run="done"}', values: 4 4 4 0x5}
      - {series: 'auxfed_running{run="done"}', values: 1 1 1 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: AuxfedWorkersLost}
      - eval_time: 7m
        alertname: AuxfedWorkersLost
        exp_alerts:
          - exp_labels: {run: retried, severity: warning}
            exp_annotations: {summary: "retried has lost workers. That costs time, and changes no result."}
          - exp_labels: {run: shrunk, severity: warning}
            exp_annotations: {summary: "shrunk has lost workers. That costs time, and changes no result."}
