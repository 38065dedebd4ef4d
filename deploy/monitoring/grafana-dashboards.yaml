apiVersion: 1
providers:
  - name: torchless
    type: file
    options:
      path: /etc/grafana/dashboards
