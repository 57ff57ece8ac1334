"""What the HTTP clients share. Only `urllib3.py` imports an optional library."""
