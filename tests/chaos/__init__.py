"""Random workflows under faults: `python -m tests.chaos --seed N --tasks 10000 --faults 100`.

The seed fixes the workflows, deadlines, cancels and the order of the faults. It cannot fix how
processes interleave, so `--keep` saves the evidence of a run and `--check` judges it again.
"""
