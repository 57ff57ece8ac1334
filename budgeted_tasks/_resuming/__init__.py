"""`iterate`, `step` and `effect`: progress that outlives an attempt. Knows nothing of Celery."""
