import json
import os

_stack = json.loads(os.environ["TEST_APP_CONFIG"])

SECRET_KEY = "test"
INSTALLED_APPS = ["django_celery_beat", "django_celery_results", "tests.adoption.shop"]
# Tables straight from the models: replaying the migrations takes long on a busy machine.
MIGRATION_MODULES = {"django_celery_beat": None, "django_celery_results": None}
DATABASES = {"default": {"CONN_MAX_AGE": None, **json.loads(os.environ["SHOP_DATABASE"])}}

CELERY_BROKER_URL = _stack["broker_url"]
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True
CELERY_TASK_DEFAULT_QUEUE = _stack["task_default_queue"]
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_TEST_FOLDER = _stack["test_folder"]
CELERY_BUDGET_GRACE = os.environ["SHOP_GRACE"]
CELERY_BUDGET_KEY_PREFIX = "shop:"
