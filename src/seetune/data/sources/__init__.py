"""From files, hubs and Python objects to records."""
