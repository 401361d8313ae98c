"""The stages. Each holds its settings and its rule, and none moves data: the drivers do that."""
