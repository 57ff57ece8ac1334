"""A billing run that charges each customer once, or lists the charge for review.

With Redis at REDIS_URL, from the top of the repository:

    celery -A examples.billing.app worker
    python -m examples.billing 2030-01
"""
