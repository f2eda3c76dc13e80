"""Reading pixels from image files. The entry point is `open_image` in `opening.py`."""
