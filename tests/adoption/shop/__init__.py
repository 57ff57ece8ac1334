"""A Django project, laid out as Celery advises. Only its own processes import it."""
