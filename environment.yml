# conda env create -f environment.yml && conda activate splatmerge
# pip installs the packages: its torch brings the CUDA libraries that the kernels need.
# With an NVIDIA driver before 580, or on Windows, take the torch that docs/troubleshooting.md names.
name: splatmerge
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - --editable .
