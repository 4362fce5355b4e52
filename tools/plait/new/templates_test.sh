#!/usr/bin/env bash
# Projects outside the checkout, which have only the tarball. tools/checks/dependent has Bazel's.
source testing/harness/shell.sh
tarball=$PWD/tools/plait.tar.gz
some_tests='--filter=World,Allreduce --ranks=3 --level=smoke'

unpack() {
  tar -xzf "$tarball" && mv plait "$1"
  prefix=$PWD/$1
}

test_make_builds_a_new_plugin_wherever_plait_lies() {
  unpack "it's \$(here) \"#1\" @NAME@"
  run 0 "$prefix/bin/plait" new net_1 'my project'
  run 0 make -C 'my project' conform ARGS="$some_tests"
  says 'net_1 0.1.0: PARTIAL RUN'
  run 0 nm -D --defined-only --just-symbols 'my project/libplait_net_1.so'
  [[ $output == plait_plugin_entry ]] || fail "it exports $output"

  mv "$prefix" 'moved on'
  PKG_CONFIG_PATH="$PWD/moved on/lib/pkgconfig" run 0 make -C 'my project' clean conform ARGS="$some_tests"
}

test_cmake_builds_a_new_plugin() {
  unpack 'a ${place} #2'
  run 0 "$prefix/bin/plait" new card card --template=' CCL'
  run 0 cmake -S card -B build -DCONFORM_ARGS="${some_tests// /;}"
  run 0 cmake --build build -j 2
  run 0 ctest --test-dir build --verbose
  says 'card 0.1.0: PARTIAL RUN'
}

test_cmake_and_pkg_config_find_the_kit() {
  unpack plait.d
  run 0 "$prefix/bin/plait" new mine mine
  run 0 cmake -S mine -B build
  run 0 cmake --build build -j 2
  run 0 "$prefix/bin/plait" info build/libplait_mine.so
  says peer_isolation
  PKG_CONFIG_PATH=$prefix/lib/pkgconfig run 0 pkg-config --variable=kit plait-plugin
  [[ $output -ef $prefix/share/plait/kit/kit.c ]] || fail "the kit is not $output"
}

test_new_refuses_bad_input_and_overwrites_nothing() {
  for name in Mine 'a b' ../up auto ''; do
    run 2 "$plait" new "$name" project
    says 'lower-case letters'
  done
  run 2 "$plait" new mine project --template=rdma
  says 'p2p, ccl'
  [[ ! -e project ]] || fail 'a refused command left a directory'
  mkdir project && echo precious >project/plugin.c
  run 2 "$plait" new mine project
  says 'project/plugin.c exists already'
  [[ $(ls -A project) == plugin.c && $(<project/plugin.c) == precious ]] || fail 'it wrote all the same'
  run 2 "$plait" new mine project/plugin.c/below
  says 'cannot write' 'Not a directory'
}

run_tests
