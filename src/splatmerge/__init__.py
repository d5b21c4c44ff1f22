"""Make trained 3D Gaussian Splatting scenes smaller by learned merging. Run `splatmerge --help`."""

from splatmerge.aliases import ROOT, install

# A wheel has the project's folders inside this package. A checkout has them at its root, as 3DGS forks do.
__path__ = list(dict.fromkeys((str(ROOT), *__path__)))
install()
