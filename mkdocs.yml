site_name: betahat
site_description: Regression for econometrics and finance, from the file to the finished table.
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - wooldridge.md
  - coming-from.md
  - Worked studies:
      - studies/staggered-policy.md
      - studies/instrument.md
      - studies/experiment.md
      - studies/factor-model.md
  - Models:
      - formulas.md
      - standard-errors.md
      - fixed-effects.md
      - instruments.md
      - generalized-linear-models.md
      - gls.md
      - many-regressions.md
      - asset-pricing.md
      - difference-in-differences.md
      - discontinuities.md
      - experiments.md
  - Results:
      - diagnostics.md
      - interpretation.md
      - teaching.md
      - tables.md
      - plots.md
      - saving.md
  - Data:
      - files.md
      - text-files.md
      - column-types.md
      - large-data.md
      - limits.md
  - Reference:
      - mathematics.md
      - api.md
      - performance.md
      - architecture.md
      - changelog.md
