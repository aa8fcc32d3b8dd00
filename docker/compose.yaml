# AuxMOM, FedAvg and a private FedBuff on one Ray cluster, and on one dashboard: http://127.0.0.1:3000
name: auxfed

x-node: &node
  image: auxfed:0.2.0
  pull_policy: never
  init: true
  shm_size: 1gb  # Ray's object store
  restart: on-failure
  environment: &environment
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN_PATH: /secrets/ray
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "0"  # the runs stop before the nodes do
    AUXFED_TOKEN_PATH: /secrets/auxfed
  volumes:
    - secrets:/secrets:ro

x-coordinator: &coordinator
  <<: *node
  # A driver needs a Ray node beside it. This one offers no cores, so all work goes to the workers.
  command:
    - sh
    - -c
    - >-
      ray start --address=head:6379 --num-cpus=0 --num-gpus=0 --object-store-memory=500000000 &&
      exec auxfed run /opt/auxfed/docker/$$EXPERIMENT --out /runs/$$RUN --resume
      execution.address=head:6379 monitor.host=0.0.0.0 monitor.linger_seconds=3600
      monitor.metrics_port=$$METRICS_PORT monitor.control_port=$$CONTROL_PORT $$OVERRIDES
  restart: on-failure:10  # a run that is refused, or that diverges, would restart for ever
  stop_grace_period: 1m  # to write a checkpoint
  volumes:
    - secrets:/secrets:ro
    - runs:/runs
  depends_on:
    worker: {condition: service_healthy}
  healthcheck:
    test: [CMD-SHELL, "wget -q -O /dev/null http://127.0.0.1:$$METRICS_PORT/metrics"]
    interval: 10s
    start_period: 2m

services:
  secrets:  # builds the image, and makes the two tokens on the first start
    image: auxfed:0.2.0
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile}
    command:
      - sh
      - -c
      - >-
        umask 077; for file in /secrets/ray /secrets/auxfed; do
        [ -s $$file ] || python -c 'import secrets; print(secrets.token_hex())' > $$file; done
    volumes:
      - secrets:/secrets

  head:
    <<: *node
    command: ray start --block --head --port=6379 --num-cpus=0 --num-gpus=0 --include-dashboard=false --object-store-memory=100000000
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD-SHELL, "ray health-check --address=head:6379"]
      interval: 5s
      start_period: 1m

  worker:  # docker compose up --scale worker=4
    <<: *node
    command: ray start --block --address=head:6379 --num-cpus=3 --object-store-memory=500000000
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD-SHELL, "grep -qsx raylet /proc/[0-9]*/comm"]
      interval: 5s
      start_period: 1m

  auxmom:
    <<: *coordinator
    environment:
      <<: *environment
      RUN: auxmom
      METRICS_PORT: "9101"
      CONTROL_PORT: "9201"
      EXPERIMENT: demo.yaml algorithm.name=auxmom
    ports: ["127.0.0.1:9201:9201"]

  fedavg:
    <<: *coordinator
    environment:
      <<: *environment
      RUN: fedavg
      METRICS_PORT: "9102"
      CONTROL_PORT: "9202"
      EXPERIMENT: demo.yaml algorithm.name=fedavg
    ports: ["127.0.0.1:9202:9202"]

  private:
    <<: *coordinator
    environment:
      <<: *environment
      RUN: private
      METRICS_PORT: "9103"
      CONTROL_PORT: "9203"
      EXPERIMENT: private.yaml
    ports: ["127.0.0.1:9203:9203"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: on-failure
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD-SHELL, "wget -q -O /dev/null http://127.0.0.1:9090/-/ready"]
      interval: 5s

  grafana:  # anyone on this machine may look, and there is no account to log in to
    image: grafana/grafana:11.6.0
    restart: on-failure
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/auxfed.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD-SHELL, "wget -q -O /dev/null http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

volumes:
  metrics:
  runs:
  secrets:
