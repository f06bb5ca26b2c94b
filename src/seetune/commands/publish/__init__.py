"""Publishing: `push`, and the push that ends `train` or `export`."""
