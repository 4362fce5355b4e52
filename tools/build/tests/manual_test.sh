#!/usr/bin/env bash
source testing/harness/shell.sh
source testing/manual/reader.sh
root=$PWD
export PLAIT_PLUGIN_PATH=$root/testing/devices:$tree/lib/plait

test_each_block_has_a_test() {
  output=$(cd "$root" && grep -H '^```' README.md docs/*.md | sed -n 's|.*/||; s/:```/ /; 1~2p' | grep -v ' text$' | LC_ALL=C sort -u | tr '\n' ,)
  [[ $output == "README.md c++,README.md sh,command.md sh,conformance.md sh,ddp.md python,devices.md c++,\
failures.md c++,failures.md sh,frameworks.md python,frameworks.md sh,healing.md sh,installing.md c,installing.md c++,installing.md cmake,installing.md sh,\
plugins.md diff,plugins.md python,plugins.md sh,python.md python,python.md sh,pytorch.md python,pytorch.md sh,rpc.md python," ]] ||
    fail "a page has a kind of block that no test follows: $output"
}

test_links_between_pages_lead_somewhere() {
  local page link target count=0
  for page in "$root/README.md" "$docs"/*.md; do
    for link in $(grep -oE '\]\((docs/)?([a-z]+\.(md|svg))?(#[^)]*)?\)' "$page" | tr -d '])('); do
      ((++count))
      target=${page%/*}/${link%#*}
      [[ $link != \#* ]] || target=$page
      [[ -e $target ]] || fail "$page links to $link"
      [[ $link != *#* ]] || sed -nE 's/[^#A-Za-z0-9 _-]//g; s/ /-/g; s/^#+-(.*)/\L\1/p' "$target" | grep -x "${link#*#}" >/dev/null ||
        fail "$page links to $link"
    done
  done
  ((count > 50)) || fail "only $count links were found"
}

test_installing() {
  cp "$root/tools/test_package.tar.gz" plait.tar.gz
  HOME=$PWD PLAIT_PLUGIN_PATH= follow installing.md
  version=$("$plait" --version | cut -d' ' -f2)
  says "This is Plait $version"
  PKG_CONFIG_PATH=plait/lib/pkgconfig run 0 pkg-config --exact-version="$version" plait plait-plugin
  run 0 grep -F "PACKAGE_VERSION $version)" plait/lib/cmake/Plait/PlaitConfigVersion.cmake
}

test_command() {
  follow command.md
  says 'allgather,1048576,'
  [[ -s bench.html ]] || fail 'there is no report'
}

test_conformance() {
  cp "$tree/lib/plait/libplait_example.so" libplait_mine.so
  follow conformance.md
  says 'SendToSelf' 'full level'
}

test_failures() {
  cp "$root/examples/survive" .
  LD_LIBRARY_PATH=$tree/lib follow failures.md
  fragments text "$docs/failures.md"
  mapfile -t shown < <(tail -n +2 failures.md.1)
  says 'Likely cause' "${shown[@]}"
  run 0 jq -r '.traceEvents[].name' timeline.json
  says allreduce
}

test_healing() {
  cp "$root/examples/heal" .
  LD_LIBRARY_PATH=$tree/lib follow healing.md
  says '[0] pi is 3.141592654, says rank 0 of 4' '[3] pi is 3.141592654, says rank 3 of 4'
}

test_cpp_fragments() {
  fragments c++ "$root/README.md" "$docs"/{devices,failures}.md
  sed -i 's/"nccl"/"imaginary"/' devices.md.1
  run 0 g++ -std=c++20 -I. -I"$tree/include" -x c++ "$root/testing/manual/frame.cc.in" -L"$tree/lib" -lplait -o frame
  LD_LIBRARY_PATH=$tree/lib run 0 "$plait" run -n 3 --keep-going -- ./frame
  says '[0] 2 ranks have 18' '[2] 2 ranks have 18'
}

run_tests
