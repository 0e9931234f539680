site_name: Tilewright
site_description: A kernel compiler and autotuner for Python
hooks: [docs/site/pages.py]
exclude_docs: |
  /site/*
  !/site/wide.css
extra_css: [site/wide.css]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a repository host makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            heading_level: 3
            members: false
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/solver.md
      - tutorials/graph.md
      - tutorials/model.md
      - tutorials/kernel.md
      - tutorials/schedules.md
  - Sparse matrices: [sparse.md, solvers.md, graphs.md, files.md, designs.md]
  - Dense matrices and models: [gemm.md, kinds.md, epilogues.md, quantizing.md, models.md, ragged.md]
  - Your own code: [own-kernels.md, variants.md, schedules.md, primitives.md, auto-scheduling.md, tvm.md]
  - Using a kernel: [operators.md, pytorch.md, export.md]
  - Tuning: [tuning.md, search.md, cluster.md, reports.md]
  - Reference:
      - commands.md
      - Python API:
          - reference/index.md
          - reference/tilewright.md
          - reference/sparse.md
          - reference/linalg.md
          - reference/gemm.md
          - reference/ragged.md
          - reference/nn.md
          - reference/te.md
          - reference/variants.md
      - troubleshooting.md
      - benchmarks.md
      - changelog.md
  - Development: [contributing.md, architecture.md, development.md]
