# `make docs` builds this site with Zensical. Any warning, such as for a broken link or anchor, fails the build.
site_name: dsbackend
docs_dir: out/docs # tools/docs_site.py fills it from docs/, README.md and CHANGELOG.md.
site_dir: out/site
strict: true
use_directory_urls: false # The site then works from the disk, without a server.

validation:
  invalid_links: true
  invalid_link_anchors: true

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - migration.md
      - zero.md
      - combinations.md
      - troubleshooting.md
  - Guides:
      - launching.md
      - preemption.md
      - clients.md
      - checkpoints.md
      - checkpoint-tool.md
      - optimizers.md
      - precision.md
      - quantization.md
      - blocks.md
      - offload.md
      - reinforcement-learning.md
      - plan.md
      - large-models.md
      - pipeline.md
      - parallelism.md
      - experts.md
      - long-context.md
      - kernels.md
      - monitoring.md
  - Reference:
      - config.md
      - api.md
      - glossary.md
      - differences.md
      - checkpoint-format.md
      - performance.md
      - gpu.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md

theme:
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            extensions: [tools.docs_site]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            heading_level: 3
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
