# `python scripts/build_site.py` copies the pages to docs_dir, and then Zensical writes the site to site/.
site_name: zoo
site_description: Attention networks for PyTorch Lightning
docs_dir: build/pages
strict: true

nav:
  - Overview: README.md
  - Tutorials:
      - Photos to a shipped file: docs/tutorials/photos.md
      - A new block to a table: docs/tutorials/block.md
      - Many GPUs to the Hub: docs/tutorials/distributed.md
  - Models:
      - docs/models.md
      - docs/weights.md
      - docs/blocks.md
      - docs/backbone.md
      - docs/explaining.md
  - Data:
      - docs/data.md
      - docs/images.md
      - docs/shards.md
  - Training:
      - docs/finetuning.md
      - docs/tasks.md
      - docs/lightning.md
      - docs/scaling.md
  - Deployment:
      - docs/predicting.md
      - docs/ood.md
      - docs/serving.md
      - docs/hub.md
      - docs/performance.md
  - API reference:
      - docs/api/models.md
      - docs/api/data.md
      - docs/api/training.md
      - docs/api/deployment.md
      - docs/api/analysis.md
      - docs/api/attention.md
  - Project:
      - docs/architecture.md
      - CHANGELOG.md

theme:
  font: false # The default fonts load from a third party.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [docs/site.css]

# Only the syntax that GitHub also renders.
markdown_extensions:
  - sane_lists
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/griffe_extension.py]
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
