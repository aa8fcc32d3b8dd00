apiVersion: 1
providers:
  - name: auxfed
    type: file
    options: {path: /etc/grafana/dashboards}
