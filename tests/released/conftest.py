# These need Flax and hold no doctests. The tests import them once they have found Flax.
collect_ignore = ["runs_1.py", "runs_2.py", "signatures.py", "write.py"]
