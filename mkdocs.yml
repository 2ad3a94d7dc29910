site_name: Ticks to Flows
theme: readthedocs

nav:
  - Getting started: [index.md, tutorial.md, logs.md, terms.md]
  - Problems: [environments.md, family.md, oracles.md]
  - Agents: [ct_ac_martingale.md, ct_q_learning.md, ct_td3.md, ct_ac_model_based.md, units.md, ct_ac_gradient.md, ct_ac_linearized.md, ct_ac_infinite_width.md, your_agent.md, recorder.md]
  - Studies: [runs.md, studies.md, leaderboard.md, peers.md]
  - Theory: [flow.md, theory.md, figures.md]
  - Reference: [api.md, performance.md, architecture.md, development.md]

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
