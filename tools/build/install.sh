#!/usr/bin/env bash
# Copies the built tree into a prefix, from which it may be moved anywhere.
set -euo pipefail
if (($# != 1)) || [[ -z $1 || $1 == -* ]]; then
  echo "Usage: tools/bazel run //tools:install -- PREFIX" >&2
  exit 2
fi
tree=$PWD/tools/plait.tree
prefix=$(cd "${BUILD_WORKING_DIRECTORY:-.}" && mkdir -p "$1" && CDPATH= cd "$1" && pwd)
cd "$tree"
find -L . -type f -printf '%P\0' | while IFS= read -r -d '' file; do
  mode=644
  [[ $file != bin/* && $file != libexec/* && $file != *.so || $file == *.tsv ]] || mode=755
  install -D -m "$mode" "$file" "$prefix/$file"
done
echo "Installed Plait into $prefix"
