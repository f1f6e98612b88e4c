# All of ECU, split by the lists that were used for Skinny's published F1.
extends: ecu.yaml
run_dir: ../runs/ecu-full

split:
  train: ../data/ecu/train.txt
  validation: ../data/ecu/val.txt
  test: ../data/ecu/test.txt

models:
  bayes: {kind: bayes, space: rgb}
  network: {kind: stored, model: network, about: the bundled network; it was trained on no ECU photo}

# Per-image mean F1 on the same test list. Both were trained on ECU.
published:
  Skinny (Tarasiewicz, Nalepa and Kawulok, 2020): 0.923
  RGB histogram (Pozzi's thesis): 0.698
