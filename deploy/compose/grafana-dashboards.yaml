apiVersion: 1
providers:
  - name: coldrow
    options: {path: /etc/grafana/dashboards}
