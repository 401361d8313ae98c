"""What `stateful=True` gives without lengths. It needs torchdata."""

from torchdata.stateful_dataloader import StatefulDataLoader

from .streamed import StreamedLoader


class StatefulLoader(StreamedLoader, StatefulDataLoader):
    """For checkpointing code that goes by torchdata's type. The iterator and the state are those of `StreamedLoader`."""
