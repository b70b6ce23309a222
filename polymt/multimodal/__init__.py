"""Speech and images. The other packages reach this one only through `core/registry.py`."""
