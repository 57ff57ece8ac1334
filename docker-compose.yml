# The order import of examples/shop, with Flower at http://localhost:5555 (log in as shop, shop).
#
#   docker compose up --build --wait
#   docker compose exec worker python -m shop                       # Prints the import's id.
#   docker compose exec worker celery -A shop budget cancel ID
#
# Set REDIS_PORT or FLOWER_PORT if the usual port is taken, and FLOWER_LOGIN to user:password.

x-shop: &shop
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis:
      condition: service_healthy

x-timing: &timing
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30s

services:
  redis:
    image: redis:7-alpine
    # The ledger has to outlive a restart, and an evicted flag would be a lost cancel.
    command: >-
      redis-server --bind 0.0.0.0 --port 6379 --dir /data
      --appendonly yes --maxmemory-policy noeviction
    restart: unless-stopped
    ports:
      - "127.0.0.1:${REDIS_PORT:-6379}:6379"
    volumes:
      - redis:/data
    healthcheck:
      <<: *timing
      test: ["CMD", "redis-cli", "-e", "-p", "6379", "ping"]

  worker:
    <<: *shop
    command: celery -A shop worker --hostname shop@worker --concurrency 2 --task-events --loglevel info
    environment:
      REDIS_URL: redis://redis:6379/0
    # A warm shutdown waits for running tasks, and an import has two minutes.
    stop_grace_period: 130s
    healthcheck:
      <<: *timing
      test: ["CMD", "celery", "-A", "shop", "inspect", "ping", "-d", "shop@worker", "-t", "5"]

  flower:
    <<: *shop
    command: celery -A shop flower --address=0.0.0.0 --port=5555
    environment:
      REDIS_URL: redis://redis:6379/0
      # Revoke and Terminate need a login, or else an API that is open to any web page.
      FLOWER_BASIC_AUTH: "${FLOWER_LOGIN:-shop:shop}"
    ports:
      - "127.0.0.1:${FLOWER_PORT:-5555}:5555"
    healthcheck:
      <<: *timing
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:5555/healthcheck")

volumes:
  redis:
