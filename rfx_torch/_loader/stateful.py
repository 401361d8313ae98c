"""What `stateful=True` gives without lengths. It needs torchdata."""

from torchdata.stateful_dataloader import StatefulDataLoader

from .streamed import StreamedLoader


class StatefulLoader(StreamedLoader, StatefulDataLoader):
    """For checkpointing code that goes by torchdata's type. Its iterator and state are those of `StreamedLoader`."""
