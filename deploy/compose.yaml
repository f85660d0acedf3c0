# A server, Prometheus and Grafana, on this host's loopback:
#   MODELS=$PWD/models docker compose -f deploy/compose.yaml up --build
name: coldrow

services:
  coldrow:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [serve, /models, --host, 0.0.0.0, --state-dir, /state]
    # The server plans its cache within this.
    mem_limit: ${MEMORY:-4g}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s
    tmpfs: [/tmp]
    volumes:
      - {type: bind, source: "${MODELS:-../models}", target: /models, read_only: true}
      - state:/state
    ports: ["127.0.0.1:50051:50051"]
    healthcheck:
      test: [CMD, coldrow, models, list]
      interval: 30s
      start_period: 10m

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/coldrow/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/coldrow.json
    volumes:
      - ./compose/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/coldrow.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/coldrow.yaml:ro
      - ./helm/coldrow/files/dashboard.json:/etc/grafana/dashboards/coldrow.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  state:
