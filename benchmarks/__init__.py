"""Measures the library beside its peers: `python -m benchmarks --help`.

Stock Celery's processes import `app` and `sender`, so those must not import the library up front.
"""
