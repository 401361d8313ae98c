# `make docs` builds this into site/. The site loads no fonts or scripts from the network.
site_name: rfx
site_description: Batches of sequences of different lengths, without padding masks
strict: true
use_directory_urls: false

hooks:
  - docs/_site.py  # makes pages of the README, and of the other files outside docs/ that the manual links to

exclude_docs: |
  /_*.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - speech.md
      - language-models.md
      - batching.md
      - compiling.md
      - jax-and-tensorflow.md
      - migrating.md
      - errors.md
      - performance.md
  - Reference:
      - reference/rules.md
      - reference/tensors.md
      - reference/ops.md
      - reference/data.md
      - reference/torch.md
      - reference/tensorflow.md
      - reference/jax.md
      - reference/testing.md
      - reference/backends.md
  - Project:
      - platforms.md
      - architecture.md
      - contributing.md
      - changelog.md

# The reference is read from the docstrings without importing anything, so the build needs no framework.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_docstrings.py]
            allow_inspection: false
            preload_modules: [rfx]
            docstring_style: null
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            line_length: 100
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            filters: ["!^_", "!^(backward|is_nested|flatten|unflatten)$"]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
