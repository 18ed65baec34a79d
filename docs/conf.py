"""Sphinx's settings. `nox -s docs` builds the site.

The site's root is the repository's, so that one relative link works both there and on a git host.
"""

import accel

project = "accel"
release = accel.__version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "benchmarks/results/*.md"]
exclude_patterns = [".*", "accel", "build", "tests"]  # which saves searching them

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"  # docstrings mark code with single backticks
autodoc_default_options = {"members": True, "member-order": "bysource", "special-members": "__call__"}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_use_unqualified_type_names = True  # their modules are private
# The reports in benchmarks/results are reached by links, and are too many for the sidebar.
suppress_warnings = ["toc.not_included"]

html_theme = "furo"
html_title = f"accel {release}"
html_extra_path = ["_site"]
html_show_copyright = False
html_copy_source = False


def setup(app):
    app.connect("autodoc-skip-member", skip_tuple_fields)


def skip_tuple_fields(app, what, name, member, skip, options):
    """Their class describes them, and their own docstring gives only their index."""
    return (member.__doc__ or "").startswith("Alias for field") or None
