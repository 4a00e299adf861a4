"""Files behind URLs: their download, their disk cache, and a sample order for data that exceeds the cache."""
