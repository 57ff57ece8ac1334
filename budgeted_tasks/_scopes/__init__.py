"""Deadlines, safe points, stages and shields. Knows neither Redis nor Celery."""
