"""Settings for Sphinx. `make docs` builds the site from the repository's Markdown and the docstrings."""

import sarcfar

project = "sarcfar"
version = release = sarcfar.__version__
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_custom_sections = [("Attributes", "params_style")]  # which allows "row, col : float"
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"sarcfar {version}"
html_show_copyright = False


def setup(app):
    app.connect("autodoc-skip-member", skip_bare_fields)


def skip_bare_fields(app, what, name, member, skip, options):
    """Python gives each field of a named tuple a docstring that says nothing."""
    return True if str(member.__doc__).startswith("Alias for field") else None
