"""Records, flags and leases in Redis. Knows nothing of Celery."""
