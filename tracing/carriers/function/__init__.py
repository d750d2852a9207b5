"""The function carrier: a keyed change to a classifier's output layer, which students inherit.

`changes` finds the changes, `fitting` stores them with the probes, `regression` finds a row in
answers, and `carrier` joins them for the registry. spec/function.md has the formulas.
"""
