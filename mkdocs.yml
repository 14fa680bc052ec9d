site_name: amtgp and fpdgp
theme: readthedocs
nav:
  - index.md
  - model.md
  - settings.md
  - transfer.md
  - pipelines.md
  - scale.md
  - troubleshooting.md
  - limits.md
  - benchmarks.md
  - transfer-benchmarks.md
  - api.md
  - architecture.md
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options:
              warnings: false
