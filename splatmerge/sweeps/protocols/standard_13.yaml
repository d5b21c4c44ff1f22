# The 13 real scenes of the 3DGS paper, at its image sizes: Mip-NeRF 360's outdoor scenes at a quarter and
# its indoor ones at a half; Tanks and Temples and Deep Blending as they come.
data: data
scenes:
  - {source_path: 360_v2/bicycle, images: images_4}
  - {source_path: 360_v2/flowers, images: images_4}
  - {source_path: 360_v2/garden, images: images_4}
  - {source_path: 360_v2/stump, images: images_4}
  - {source_path: 360_v2/treehill, images: images_4}
  - {source_path: 360_v2/room, images: images_2}
  - {source_path: 360_v2/counter, images: images_2}
  - {source_path: 360_v2/kitchen, images: images_2}
  - {source_path: 360_v2/bonsai, images: images_2}
  - {source_path: tandt/truck}
  - {source_path: tandt/train}
  - {source_path: db/drjohnson}
  - {source_path: db/playroom}
merge:
  - {keep: [0.2, 0.1, 0.05, 0.03]}               # scored as plain PLY
  - {keep: [0.2, 0.1, 0.05, 0.03], export: sog}  # scored as the packed file
seeds: [0]
