"""`check`: does this machine give the right answers, on which path, and how fast? Start reading at `run.py`."""
