# The pages and their order come from docs/README.md. See website/hooks.py.
site_name: depara
site_description: Find which pretrained vision model to start from, and at which layer.
use_directory_urls: false  # so that site/index.html also works without a server
hooks:
  - website/hooks.py
not_in_nav: CREDITS.md
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
theme:
  name: material
  font: false  # nothing is fetched from another host
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [website/extra.css]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
