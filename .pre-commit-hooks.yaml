- id: tilewright-check
  name: Every macro variant compiles
  description: Runs `tilewright check` on the folders in `args`.
  entry: tilewright check
  language: python
  # A header or the configuration bears on files that are not staged. Unchanged files come from the cache.
  args: [.]
  pass_filenames: false
  files: '(\.(cl|cu|c|h|cuh|inc)|(^|/)tilewright\.toml)$'
