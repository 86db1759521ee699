"""From a bundle to firmware: what memory it needs, and C sources."""
