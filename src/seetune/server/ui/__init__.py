"""The local page of `seetune ui`. Each view has a package, with its routes and its templates."""
