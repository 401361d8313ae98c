"""Between padded and packed rows. Start at ``pack``."""
