from celery import Celery

import budgeted_tasks as bt

app = Celery("shop")
bt.install(app)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
