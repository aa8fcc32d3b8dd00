global:
  scrape_interval: 2s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: auxfed
    static_configs:
      - targets: ["auxmom:9101", "fedavg:9102", "private:9103"]
