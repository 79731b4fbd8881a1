"""Run sluicedb on hardware and systems that are not at hand. See docs/contributing.md."""
