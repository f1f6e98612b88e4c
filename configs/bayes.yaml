# The bundled fast colour model, fitted to images with model-labelled masks, which `make bayes-model` generates.
run_dir: ../runs/bayes

data:
  images: ../data/people
  masks: ../runs/people-masks
  skin: white
  source: run make bayes-model

split: {seed: 0, train: 0.7, validation: 0.25, test: 0.05}
objective: f1

models:
  bayes: {kind: bayes, space: rgb, bins: [16, 32, 64]}  # 128 bins makes the file five times larger
