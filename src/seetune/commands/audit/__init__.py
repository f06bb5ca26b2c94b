"""`seetune audit`: labelled rows, ranked by how likely the label is wrong."""
