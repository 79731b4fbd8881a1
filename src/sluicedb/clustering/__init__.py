"""k-means, which the indexes that keep rows in lists share."""
