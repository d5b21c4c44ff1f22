"""Make trained 3D Gaussian Splatting scenes smaller by learned merging. Run `splatmerge --help`."""
