"""Which precision each layer should have, and what else is worth doing."""
