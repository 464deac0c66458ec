site_name: napari-noisyseg
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
markdown_extensions: [tables, pymdownx.superfences, sane_lists]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Guides: [install.md, tutorial.md, example.md, teaching.md, study.md, statistics.md, point-count.md]
  - Reference: [reference.md, api.md, files-in.md, annotations.md, files-out.md, glossary.md]
  - Evidence: [model-card.md, method.md, papers.md, benchmarks.md]
  - For contributors: [architecture.md]
