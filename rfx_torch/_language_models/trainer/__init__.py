"""`PackedTrainer`, a mixin for the Trainer of Hugging Face's transformers.

`settings` refuses what packing cannot honour, and `probing` finds out how the model has to be called. `samples` says
what a sample must be like, and `reading` holds a dataset to that. `loading` plans which samples share a batch,
`collating` makes the model's inputs of them, and `mixin` hands all that to the Trainer.
"""
