"""Sphinx's settings for the API reference, which is built from the package's docstrings."""

import enum

import cupydecode

project = "cupydecode"
release = cupydecode.__version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"  # A name in single backticks links to that object, if it is public.

# Each module shows what its `__all__` lists. A class also shows the methods that it inherits,
# except those from the built-in types that are named here.
autodoc_default_options = {"members": True, "inherited-members": "int,tuple,Enum"}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # Arrays are annotated as Any. The docstrings give dtypes and shapes.

# These settings keep an entry that has several names, or a type such as `int64 [B]`, as written.
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

smartquotes = False  # Values such as "raw" can then be copied into code.
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_sidebars = {"**": ["searchfield.html", "localtoc.html"]}
html_theme_options = {"page_width": "1250px", "sidebar_width": "320px"}
toc_object_entries_show_parents = "hide"


def _keep_enum_members(app, what, name, member, skip, options):
    """An enum's members have no docstrings, so autodoc would otherwise leave them out."""
    return False if isinstance(member, enum.Enum) else None


def setup(app):
    app.connect("autodoc-skip-member", _keep_enum_members)
