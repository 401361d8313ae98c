"""The two ways to apply the stages' rules.

With lengths, `plan` works out a whole epoch in arrays, `deal` makes steps of that for the ranks, and `orders` reads the
samples of one batch. Without, `inputs` reads the dataset, and `flow` passes the samples through the rules as they come.
Both cut samples by `pieces`, and are iterated by `passes`.
"""
