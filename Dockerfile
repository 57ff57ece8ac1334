# The example's worker and Flower, for docker-compose.yml.
FROM python:3.13-slim

COPY pyproject.toml README.md /src/
COPY budgeted_tasks /src/budgeted_tasks
RUN pip install --no-cache-dir /src "flower>=2,<3"

WORKDIR /examples
COPY examples/shop /examples/shop
USER nobody
