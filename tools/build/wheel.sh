#!/usr/bin/env bash
# Packs the built Python package as a manylinux wheel.
set -euo pipefail
if (($# != 1)) || [[ -z $1 || $1 == -* ]]; then
  echo "Usage: tools/bazel run //tools:wheel -- DIRECTORY" >&2
  exit 2
fi
if [[ -z ${PLAIT_BUNDLED:-} ]]; then
  echo "plait: this wheel needs the portable build; run it as \`tools/bazel run //tools:wheel\`, without PLAIT_PORTABLE=0." \
    "\`pip wheel .\` makes one for machines like this." >&2
  exit 2
fi
export PLAIT_BUILT_TREE=$PWD/python/package.tree PATH=${PLAIT_PYTHON%/*}:$PATH
directory=$(cd "$BUILD_WORKING_DIRECTORY" && mkdir -p "$1" && CDPATH= cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

# A plugin whose library did not fit is built all the same, and only says so.
if "$PLAIT_BUILT_TREE/plait/_native/bin/plait" info | grep 'build it again' | grep -v 'without MPI' >&2; then exit 1; fi

python -I -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$work" "$BUILD_WORKSPACE_DIRECTORY"
# It gives the tag only if every program and library in the wheel keeps to it.
python -I -m auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$work/tagged" "$work"/*.whl 2>"$work/log" ||
  { cat "$work/log" >&2 && exit 1; }
cd "$work/tagged"
cp ./*.whl "$directory"
echo "Wrote $directory/$(echo *.whl)"
