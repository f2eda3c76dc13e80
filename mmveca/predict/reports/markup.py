"""The style sheet of the report, and the rendering of its tables, legends and images as HTML."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_DPI = 180
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem } h2 { margin-top: 2.2rem } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
td, th { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e3e6ea }
tr > :first-child { text-align: left; position: sticky; left: 0; background: white;
  min-width: 6.5rem; overflow-wrap: anywhere }
thead th { position: sticky; top: 0; z-index: 1; background: white; vertical-align: bottom }
thead th:first-child { z-index: 2 }
.scroll { overflow: auto; max-height: 85vh }
.matrix td + td { text-align: center; padding: .2rem .4rem }
.matrix thead th + th { writing-mode: vertical-rl; text-align: right; padding: .4rem .2rem }
.warning { background: #fff1e5; border-left: 4px solid #d1600f; padding: .5rem .8rem }
.swatch { display: inline-block; width: .8em; height: .8em; margin-right: .5em;
  box-shadow: 0 0 0 1px #0004 }
ul { display: flex; flex-wrap: wrap; gap: .3rem 1.2rem; padding: 0; list-style: none }
.scores { gap: .4rem; font-size: 14px }
.scores li { background: #eef2f6; border-radius: 4px; padding: .2rem .6rem }
figure { margin: 0 } .example { margin-bottom: 1.6rem } .example > figcaption { font-weight: 600 }
.views { display: grid; gap: .5rem; margin-top: .3rem;
  grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)) }
.views.small { grid-template-columns: repeat(4, 1fr) }
.views img { display: block; width: 100%; max-height: 36rem; object-fit: contain;
  object-position: left }
.views figcaption { font-size: 13px; color: #57606a }
.views ul { justify-content: center; margin: 0 1rem .5rem 3rem }
@media (max-width: 44rem) {
  .views.small { grid-template-columns: repeat(2, 1fr) } .scores { font-size: 12px } }
"""


def format_hex_color(color: ArrayLike) -> str:
    return f"#{bytes(np.asarray(color, np.uint8)).hex()}"


def render_key(text: str, color: ArrayLike | None) -> str:
    """Render plain `text` after a swatch of `color`, which is empty for None."""
    background = "none" if color is None else format_hex_color(color)
    return f'<span class="swatch" style="background:{background}"></span>{escape(text)}'


def render_legend(keys: Iterable[str]) -> str:
    """Render results of `render_key` in a row."""
    return f"<ul>{''.join(f'<li>{key}</li>' for key in keys)}</ul>"


def render_warnings(warnings: Iterable[str]) -> str:
    return "".join(f'<p class="warning">{escape(warning)}</p>' for warning in warnings)


def render_cells(texts: Iterable[str], tag: str = "td") -> list[str]:
    return [f"<{tag}>{escape(text)}</{tag}>" for text in texts]


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]], css_class: str = "") -> str:
    """Render a scrollable table. `header` is plain text, and `rows` hold rendered cells."""
    head = "".join(render_cells(header, "th"))
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    content = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return f'<div class="scroll"><table class="{css_class}">{content}</table></div>'


def render_views(views: Sequence[str]) -> str:
    """Render results of `render_view` or `render_plot` in a grid: two in a row, or else four."""
    css_class = "views" if len(views) == 2 else "views small"
    return f'<div class="{css_class}">{"".join(views)}</div>'


def render_example(caption: str, views: Sequence[str]) -> str:
    """Render the `views` of one image under the plain text `caption`."""
    heading = f"<figcaption>{escape(caption)}</figcaption>"
    return f'<figure class="example">{heading}{render_views(views)}</figure>'


def render_view(pixels: np.ndarray, caption: str) -> str:
    """Render `[H, W, 3]` RGB `pixels` above the plain text `caption`."""
    buffer = BytesIO()
    # Chroma subsampling would blur thin colored outlines.
    Image.fromarray(pixels).save(buffer, "jpeg", quality=85, subsampling=0)
    image = embed_image(buffer.getvalue(), "jpeg", caption)
    return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"


def render_plot(figure: Figure, alt_text: str, legend: str = "") -> str:
    """Render a plot above its rendered `legend`."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=PLOT_DPI)
    return f"<figure>{embed_image(buffer.getvalue(), 'png', alt_text)}{legend}</figure>"


def embed_image(content: bytes, image_format: str, alt_text: str) -> str:
    source = f"data:image/{image_format};base64,{b64encode(content).decode()}"
    return f'<img alt="{escape(alt_text)}" src="{source}">'
