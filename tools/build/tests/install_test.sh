#!/usr/bin/env bash
source testing/harness/shell.sh
root=$PWD

install_and_move() {
  (cd "$root" && BUILD_WORKING_DIRECTORY=$OLDPWD tools/build/install.sh 'first place' >/dev/null)
  mv 'first place' moved
}

test_a_moved_tree_builds_and_runs_programs() {
  install_and_move
  run 0 moved/bin/plait conform example --filter=World --ranks=2
  local link=(-Imoved/include -Lmoved/lib -lplait "-Wl,-rpath,$PWD/moved/lib")
  run 0 gcc -std=c99 -pedantic -Werror "$root/examples/allreduce.c" "${link[@]}" -o allreduce
  run 0 g++ -std=c++20 -Wall -Werror "$root/examples/survive.cc" "${link[@]}" -o survive
  run 0 moved/bin/plait run -n 2 -- ./allreduce
  says 'the sum over 2 ranks is 3'
}

test_cdpath_does_not_move_the_prefix() {
  mkdir -p elsewhere/prefix
  (cd "$root" && CDPATH=$OLDPWD/elsewhere BUILD_WORKING_DIRECTORY=$OLDPWD tools/build/install.sh prefix >/dev/null)
  [[ -x prefix/bin/plait ]] || fail 'it did not install into the prefix'
}

test_it_needs_only_the_runtimes_and_looks_only_in_itself() {
  for file in "$tree"/{bin/plait,libexec/plait/conformance,lib/libplait.so,lib/plait/*.so}; do
    output=$(readelf -d "$file" | sed -nE 's/.*(NEEDED|R.*PATH).*\[(.*)\]/\2/p' |
      grep -vE '^(lib(c|m|stdc\+\+|gcc_s|plait)\.so|ld-linux|\$ORIGIN/(\.\./)+lib$)')
    [[ $file == */gloo_engine.so ]] && output=$(grep -v '^libgloo\.so\|^/' <<<"$output")
    [[ $file == */libplait_shm.so ]] && output=$(grep -v '^libhwloc\.so' <<<"$output")
    [[ $file == */libplait_mpi.so ]] && output=$(grep -v '^libmpi\.so\|^/' <<<"$output")
    [[ -z $output ]] || fail "$file has $output"
  done
}

test_the_core_exports_its_headers_functions_and_nothing_else() {
  run 0 diff <(nm -D --defined-only "$tree/lib/libplait.so" | awk '$2 != "A" { print $3 }' | sort) \
    <(cat "$tree"/include/plait/*.h | sed -nE 's/^PLAIT_EXPORT .*[ *](plait_[a-z_]+)\(.*/\1@@PLAIT_1.0/p' |
      sed -E '/^plait_(group_lost_ranks|request_set_timeout)@/s/1\.0$/1.1/; /^plait_(deadline_ns|group_key)@/s/1\.0$/1.2/' |
      sed -E '/^plait_group_on_device_failure@/s/1\.0$/1.4/; /^plait_set_thread_pool@/s/1\.0$/1.5/' |
      sed -E '/^plait_group_(admit|join|listen|merge|waiting)@/s/1\.0$/1.6/' |
      grep -v plait_plugin_entry | sort)
}

test_a_plugin_exports_one_symbol_and_takes_none_from_the_core() {
  for plugin in "$tree"/lib/plait/*.so; do
    output=$(nm -D "$plugin" | awk '$(NF - 1) !~ /[UwA]/ || $NF ~ /^plait/ { print $NF }')
    [[ $output == plait_plugin_entry ]] || fail "$plugin has $output"
  done
}

run_tests
