#!/usr/bin/env bash
# The promise of docs/abi.md. Nothing under 1.0/ may ever change.
source testing/harness/shell.sh
source testing/abi/abi.sh
root=$PWD
here=$PWD/testing/abi
frozen=$here/1.0
# The headers of 1.0 lack this capability, so the example declares none in its place.
flags=(-I"$PWD/plugins/kit/include" -DPLAIT_CAPABILITY_CLOSE_ON_EXEC=0)
kit=$PWD/plugins/kit/kit.c
example=("${flags[@]}" "$PWD/plugins/example/example.c" "$kit")
clang=$(command -v clang-16 clang | head -n 1)
[[ -n $clang ]] && command -v abidiff >/dev/null || skip_for_lack 'it needs clang and abidiff'

# build_plugin FILE COMPILER ARGUMENTS...
build_plugin() { mkdir -p "$(dirname "$1")" && run 0 "${@:2}" -shared -fPIC -o "$1"; }
build_program() { run 0 gcc -std=c99 "${@:2}" -L"$tree/lib" -lplait -Wl,-rpath,"$tree/lib" -o "$1"; }

# copy_headers SED_SCRIPT: the frozen ones, changed, into ./changed.
copy_headers() {
  mkdir -p changed/plait
  for header in plait.h plugin.h; do sed -E "$1" "$frozen/plait/$header" >changed/plait/$header; done
}

# Prints what differs from 1.0. A struct may have grown.
layout_changes() {
  paste -d'|' "$frozen/layout.txt" <(describe_layout "$frozen" "$1") | awk -F'|' '
    { split($1, old, " "); split($2, new, " ") }
    $1 != $2 && !(old[1] ~ /^sizeof/ && old[1] == new[1] && new[2] > old[2])'
}

test_sizes_offsets_and_constants_are_pinned() {
  output=$(layout_changes "$tree/include")
  [[ -z $output ]] || fail "these changed:"$'\n'"$output"
  copy_headers 's/PLAIT_BOOL = 1/PLAIT_BOOL = 99/; s/^  uint32_t tag;/  uint64_t extra; &/; s/^  int32_t peer;.*root.*/& int32_t a[2];/'
  output=$(layout_changes changed 2>&1)
  says 'PLAIT_BOOL 1|'
}

test_abidiff_finds_no_break() {
  describe_library "$tree/lib/libplait.so" "$tree/include" >now.abi
  run 0 abidiff "$here/libplait.abi" now.abi
  sed -E "s/layout-offset-in-bits='32'/layout-offset-in-bits='48'/" now.abi >moved.abi
  run 4 abidiff "$here/libplait.abi" moved.abi
  says 'offset changed'
}

# runs_with INCLUDES: a plugin and an application that were built with those headers.
runs_with() {
  build_plugin plugins/example/libplait_example.so gcc -std=c99 -I"$1" "${example[@]}"
  build_program application -I"$1" "$root/core/abi/c_api_test.c"
  run 0 ./application
  run 0 "$conform" plugins/example/libplait_example.so --level=smoke --ranks=2 --filter='COL-3,P2P-6,P2P-8,GRP-4,DTH-1,REC-1,GRW-*'
}

test_a_plugin_and_an_application_of_1_0_pass() { runs_with "$frozen"; }

test_ones_with_larger_and_newer_structs_pass() {
  copy_headers 's/ABI_MINOR 0/ABI_MINOR 9/; /fingerprint;/!s/^\}( plait_[a-z_]+)?;/uint64_t later[3]; &/; /^enum \{$/,/;/s/uint64_t later.3.; //'
  (($(cat changed/plait/* | grep -c 'later.3') >= 14)) || fail 'the structs did not grow'
  runs_with changed
}

test_another_major_version_is_refused() {
  copy_headers 's/ABI_MAJOR 1/ABI_MAJOR 2/'
  build_plugin libplait_two.so gcc -Ichanged "${example[@]}"
  run 2 "$conform" ./libplait_two.so
  says 'built for ABI 2.0' 'this Plait has ABI 1.'
}

test_three_compilers_plugins_share_one_core() {
  build_plugin gcc.so gcc -std=c99 -pedantic-errors -I"$frozen" "${example[@]}"
  build_plugin clang.so "$clang" -std=c99 -I"$frozen" "${example[@]}"
  run 0 gcc -std=c99 -fPIC -I"$frozen" "${flags[@]}" -c "$kit" -o kit.o
  build_plugin old.so g++ -std=c++20 -D_GLIBCXX_USE_CXX11_ABI=0 -I"$frozen" -I"$root" "${flags[@]}" "$here/old_strings.cc" kit.o
  build_program together -I"$frozen" "$here/together.c"
  printf '%s\n' 0 1 2 >ranks
  STORE=file://$PWD/store PLAIT_JOB_SECRET=together WORLD_SIZE=3 \
    run 0 xargs -a ranks -P 0 -I @ env RANK=@ ./together ./gcc.so ./clang.so ./old.so
  says '0.1.0, for ABI 1.0, sums to 3' '0.1.0, for ABI 1.0, sums to 6' 'strings of 8 bytes, for ABI 1.0, sums to 9'
}

run_tests
