site_name: gmgig_ppl
use_directory_urls: false  # so that site/index.html works without a server

# The hook gives every page its path relative to the repository root.
hooks:
  - docs/mkdocs_hooks.py
exclude_docs: |
  /mkdocs_hooks.py
  __pycache__/
watch: [README.md, models.md, gmgig_ppl]

nav:
  - Home: README.md
  - User guide:
      - models.md
      - docs/data.md
      - docs/families.md
      - docs/posterior.md
      - docs/engines.md
      - docs/checks.md
      - docs/feature-selection.md
      - docs/custom-models.md
      - docs/numpyro.md
      - docs/sklearn.md
      - docs/translating.md
      - docs/mgig.md
  - Reference:
      - docs/api.md
      - docs/defaults.md
      - docs/inference.md
      - docs/limits.md
      - docs/file-format.md
  - Measurements:
      - docs/accuracy.md
      - docs/speed.md
      - docs/paper.md
      - benchmarks/README.md
  - Development:
      - docs/code.md
      - CHANGELOG.md

theme:
  name: mkdocs
  navigation_depth: 3

# `mkdocs build --strict` turns each of these warnings into an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
