"""The docs site. Its source folder is the repository's root, so that the same links work in both."""

project = html_title = "Popcorn"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**.md", "packages/*/README.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = html_copy_source = False
