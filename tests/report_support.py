"""A parser for the HTML report."""

from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

UNSAFE_NAMES = ["=1+1", "<script>alert(1)</script>", 'a "b" & c']


class ParsedPage(HTMLParser):
    """The tag names, the text nodes and the linked URLs of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.urls = []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def get_cells(self, first_cell, count):
        """Return the `count` texts after the first text that equals `first_cell`."""
        return self.texts[self.texts.index(first_cell) + 1 :][:count]

    def decode_views(self):
        """Return the RGB pixels of each JPEG, which omits the plots."""
        contents = [b64decode(url.partition(",")[2]) for url in self.urls if "/jpeg;" in url]
        return [np.array(Image.open(BytesIO(content)), int) for content in contents]
