"""What the indexes need from a backend, with a module for each kind of operation."""
