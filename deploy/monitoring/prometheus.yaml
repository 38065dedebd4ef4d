global:
  scrape_interval: 5s

scrape_configs:
  - job_name: torchless
    authorization:
      credentials_file: /run/secrets/api-key
    static_configs:
      - targets: [torchless:8000]
