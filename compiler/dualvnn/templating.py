"""The loader of the Jinja2 templates in `dualvnn.templates`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2


@cache
def load_template(name: str, *, html: bool = False, **filters: Callable[..., Any]) -> jinja2.Template:
    """Return the cached template `name`, with `filters` registered as Jinja2 filters.

    With `html`, every value is HTML-escaped. Without it, the newline after a block tag is removed.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dualvnn.templates", "."),
        autoescape=html,
        trim_blocks=not html,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= filters
    return environment.get_template(name)
