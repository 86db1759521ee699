"""From a `Model` to a bundle. Start at `driver.py`."""
