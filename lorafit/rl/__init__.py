"""Episodes, environments and rewards."""
