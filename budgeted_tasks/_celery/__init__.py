"""The Celery binding: the base class, publishing, revoking, the ladder, settling and the reaper."""
