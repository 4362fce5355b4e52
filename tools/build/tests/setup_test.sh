#!/usr/bin/env bash
# tools/bazel's choices, on a PATH that has only the programs that each test puts there.
source testing/harness/shell.sh
root=$PWD

# program NAME BODY
program() {
  mkdir -p bin
  printf '#!%s\n%s\n' "$BASH" "$2" >"bin/$1"
  chmod +x "bin/$1"
}

bare_machine() {
  program g++ :
  program nm :
  for name in bash dirname readlink mkdir rm touch flock uname chmod sha256sum env sh; do
    ln -s "$(command -v $name)" bin/
  done
  program id 'echo 1000'
}

wrapper() { PATH=$PWD/bin PLAIT_CACHE=$PWD/cache "$root/tools/bazel" "$@"; }

test_a_matching_bazel_is_used_and_arguments_stay_whole() {
  bare_machine
  program bazel '[[ $1 == --version ]] && echo "bazel 7.7.1" || printf "<%s>" "$@"'
  run 0 wrapper run 'two words'
  says '<run><two words>'
}

test_cdpath_does_not_hide_the_checkout() {
  bare_machine
  program bazel 'echo "bazel 7.7.1"'
  run 0 env -C "$root" CDPATH=. PATH="$PWD/bin" PLAIT_CACHE="$PWD/cache" tools/bazel version
}

test_another_version_leads_to_conda_once() {
  bare_machine
  program bazel 'echo "bazel 7.7.10"'
  program mamba "mkdir -p \$5/bin; printf '#!$BASH\necho pinned' >\$5/bin/bazel; chmod +x \$5/bin/bazel"
  run 0 wrapper version
  says 'installing bazel=7.7.1' pinned
  run 0 wrapper version
  does_not_say installing
}

test_a_download_with_the_wrong_checksum_is_never_run() {
  bare_machine
  program update-ca-certificates :
  program curl 'echo "echo tampered" >"$6"'
  run 2 wrapper version
  says 'wrong checksum'
  does_not_say tampered
}

test_without_rights_it_prints_the_command() {
  bare_machine
  rm bin/g++
  program apt-get 'echo apt ran'
  run 2 wrapper version
  says "sudo sh -c 'apt-get update" 'g++'
  does_not_say 'apt ran'
}

test_two_installations_take_turns() {
  bare_machine
  rm bin/g++
  program id 'echo 0'
  program bazel 'echo "bazel 7.7.1"'
  mkfifo began gate said
  # As the real one, it refuses to run twice at once. The first to start waits at the gate.
  program apt-get 'mkdir running || exit 100
    if mkdir first; then echo >began; read -r <gate; fi; rm -r running'
  wrapper version &>/dev/null &
  local first=$!
  read -r <began
  wrapper version &>said &
  local second=$!
  exec 3<said
  until [[ ${output:-} == *waiting* ]]; do read -r output <&3 || break; done
  echo >gate
  wait "$first" || fail "the first exited with $?"
  wait "$second" || fail "the second exited with $?"
}

test_a_wheel_without_conda_says_what_it_needs() {
  bare_machine
  run 2 wrapper run //tools:wheel -- dist
  says 'cannot make a portable build'
}

test_a_tarball_without_conda_is_built_for_this_machine_and_says_so() {
  bare_machine
  program bazel '[[ $1 == --version ]] && echo "bazel 7.7.1" || printf "<%s>" "$@"'
  PLAIT_CUDA_ROOT=none run 0 wrapper build //tools:package
  says 'only for machines like this one' '<build><//tools:package>'
  does_not_say bazelrc
}

test_a_package_is_never_built_without_nccl_unasked() {
  bare_machine
  program python3 'exit 1'
  PLAIT_PORTABLE=auto run 2 wrapper build //python:package
  says 'headers of CUDA and NCCL' PLAIT_CUDA_ROOT
}

test_the_portable_build_needs_no_system_package() {
  [[ $(uname -m) == x86_64 ]] || return 0
  bare_machine
  rm bin/g++
  (PLAIT_CACHE=cache && source "$root/tools/build/portable.sh" && mkdir -p "$PORTABLE" "$CUDA_HEADERS" &&
    touch {"$PORTABLE","$CUDA_HEADERS"}/.complete)
  program bazel '[[ $1 == --version ]] && echo "bazel 7.7.1" || echo "$CC $*"'
  run 0 wrapper build //tools:package
  says conda-linux-gnu-gcc portable.bazelrc
  run 2 wrapper build //tools:plait
  says g++
}

run_tests
