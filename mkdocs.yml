site_name: Ticks to Flows
theme: readthedocs

nav:
  - Getting started: [index.md, terms.md]
  - Study the paper: [ct_ac_linearized.md, ct_ac_infinite_width.md, ct_ac_gradient.md, flow.md, theory.md, figures.md]
  - Get a controller: [tutorial.md, your_system.md, solver.md, real_plants.md, heater.md, logs.md, units.md]
  - Learn without a model: [ct_ac_martingale.md, ct_q_learning.md, ct_ac_model_based.md, ct_td3.md, other_libraries.md, unseen.md, leaderboard.md, peers.md, your_agent.md, recorder.md]
  - Problems: [environments.md, family.md, features.md, oracles.md]
  - Runs: [runs.md, choosing_an_env.md, scores.md, best_policy.md, results.md, studies.md]
  - Reference: [api.md, methods.md, safeguards.md, performance.md, architecture.md, development.md]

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
