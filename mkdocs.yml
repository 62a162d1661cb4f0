site_name: jax_embag
site_description: Fused embedding bags for JAX
site_dir: build/site
strict: true
use_directory_urls: false # so that the site can be read without a server
hooks: [tools/site_pages.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__(call|getitem)__$", "!^checked$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            members_order: source
            docstring_options: { returns_multiple_items: false, returns_named_value: false }

nav:
  - Overview: index.md
  - Start: [installing.md, tutorial.md, converting.md, CHANGELOG.md]
  - Tasks:
      - layers.md
      - many-tables.md
      - checkpoints.md
      - raw-ids.md
      - serving.md
      - sharding.md
      - host-tables.md
      - keras.md
      - recipes.md
      - slow-steps.md
  - Reference:
      - lookups.md
      - sparse-training.md
      - settings.md
      - other-libraries.md
      - performance.md
      - glossary.md
  - API:
      - api/lookups.md
      - api/batches.md
      - api/gradients.md
      - api/optim.md
      - api/tables.md
      - api/raw-ids.md
      - api/nnx.md
      - api/linen.md
      - api/backends.md
  - Examples:
      - examples/movielens.md
      - examples/online.md
      - examples/memory_layer.md
      - examples/language_model.md
      - examples/search.md
      - examples/dlrm.md
  - Internals: [architecture.md, cuda.md, testing.md]
