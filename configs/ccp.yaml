# The paper's experiment on Clothing Co-Parsing (Yang, Luo and Lin, CVPR 2014), in its original layout.
extends: paper.yaml
run_dir: ../runs/ccp

data:
  name: Clothing Co-Parsing
  images: ../data/ccp/photos
  masks: ../data/ccp/annotations/pixel-level
  skin: 41
  source: run make paper-ccp, which clones github.com/bearpaw/clothing-co-parsing, or add CCP=DIR for your own copy

# Only the paper's eleven classifiers, for a short run. compare.yaml adds the other models.
models: {hs-wrap: null, superpixel: null}
