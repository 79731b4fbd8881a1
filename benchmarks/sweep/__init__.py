"""Every feature through every interface, at sizes that nothing was tuned for."""
