site_name: paramtree
site_description: The parameter layer for JAX programs

theme:
  name: mkdocs
  highlightjs: false # It would load from another host. Pygments highlights at build time instead.
  navigation_depth: 3

hooks: [mkdocs_menu.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__truediv__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
