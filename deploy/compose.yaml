# torchless on 127.0.0.1:8000, and its Grafana dashboard on 127.0.0.1:3000. See docs/deployment.md.
name: torchless

services:
  torchless:
    build: ..
    image: torchless
    command: [serve, /models, --demo]
    environment:
      TORCHLESS_API_KEY: ${TORCHLESS_API_KEY:?choose a key for calls and metrics}
      TORCHLESS_GRPC_PORT: 8001
      TORCHLESS_ADMIN_KEY:  # while it is unset, loading and unloading over HTTP are off
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    volumes:
      - ${MODELS:-./models}:/models:ro
      - state:/var/lib/torchless
      - cache:/var/cache/torchless
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 30s  # longer than the server's own --drain-timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [api-key]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/torchless.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./monitoring/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/torchless.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/torchless.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/torchless.json:ro
    restart: unless-stopped

secrets:
  api-key:
    environment: TORCHLESS_API_KEY

volumes:
  state:
  cache:
  prometheus:
