"""Imports a large CSV file of orders into a database, through cancels, deploys and crashes.

With Redis at REDIS_URL, from the top of the repository:

    celery -A examples.order_import.app worker
    python -m examples.order_import orders.csv orders.db
"""
