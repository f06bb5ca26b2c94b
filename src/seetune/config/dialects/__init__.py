"""From the files and flags that people already have to one `RunConfig`."""
