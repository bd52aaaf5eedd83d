site_name: distembed
site_description: Sharded embedding tables for PyTorch
use_directory_urls: false # so that site/index.html opens from a disk
exclude_docs: hooks.py
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, distembed]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - offline
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            extensions: ["docs/hooks.py:FenceExamples"]
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Command line:
      - csv.md
      - tasks.md
      - own-model.md
      - daily-loop.md
      - cluster.md
      - serving.md
  - Library:
      - library.md
      - any-model.md
      - torchrec.md
      - update-rules.md
      - planning.md
      - dynamic.md
      - storage.md
      - checkpoints.md
      - inference.md
      - shared-embedding.md
      - recipes.md
  - Reference:
      - configs.md
      - data.md
      - reference/tasks.md
      - reference/serving.md
      - reference/library.md
      - reference/planning.md
      - reference/tables.md
      - reference/checkpoints.md
      - reference/inference.md
      - reference/torchrec.md
      - reference/formats.md
      - performance.md
  - API:
      - api/index.md
      - api/tables.md
      - api/batches.md
      - api/training.md
      - api/optim.md
      - api/planning.md
      - api/checkpoints.md
      - api/inference.md
      - api/ops.md
      - api/experiment.md
      - api/tools.md
  - Development:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
      - kernels.md
