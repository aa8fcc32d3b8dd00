groups:
  - name: auxfed
    rules:
      - alert: AuxfedRunStalled
        # No round for five minutes, and for ten times as long as the last one took. A coordinator
        # that vanished while it was running counts too, for an hour.
        expr: >-
          (
            auxfed_round_age_seconds > 300
            and auxfed_running == 1
            unless auxfed_round_age_seconds < 10 * auxfed_round_duration_seconds
          ) or (
            last_over_time(auxfed_running[1h]) == 1
            unless on (run) last_over_time(auxfed_running[5m])
            unless on (run) last_over_time(auxfed_running[1h]) == 0
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has stopped finishing rounds."

      - alert: AuxfedLossDiverging
        # Three times the best of the last hour throughout two minutes, or an end by divergence.
        expr: >-
          min_over_time(auxfed_train_loss[2m]) > 3 * min_over_time(auxfed_train_loss[1h]) > 0.01
          or max_over_time(auxfed_diverged[15m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "The loss of {{ $labels.run }} is diverging. Lower local.lr."

      - alert: AuxfedWorkersLost
        expr: >-
          increase(auxfed_retries_total[10m]) > 0
          or (
            max_over_time(auxfed_workers[2m]) < max_over_time(auxfed_workers[30m])
            and auxfed_running == 1
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has lost workers. That costs time, and changes no result."
