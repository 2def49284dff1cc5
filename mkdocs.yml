# `make docs` builds this. The front page, the navigation and the reference come from docs/site/pages.py.
site_name: atb-py
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder; only the search needs a server
exclude_docs: /site/*.py
extra_css: [site/wide.css]
hooks: [docs/site/pages.py]

strict: true
validation:
  omitted_files: warn  # a page that the README's table does not list
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the pages fetch nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.top, search.highlight, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,.()]+'  # so that `graph` finds `atb.graph`
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # it reads the source, and so needs neither torch nor a build
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 110
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
