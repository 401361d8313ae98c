"""The calls that a model makes every day, against hand-written code that makes its mask and index once a batch."""
