"""The architecture registry, the backbone families, and attention grafting."""
