run_dir: run
data: {images: images, masks: masks}
split: {train: 6, validation: 6, test: 6}
models:
  cbcr: {kind: histogram, space: cbcr, bins: 16, sigma: 0}
