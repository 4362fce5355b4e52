#!/usr/bin/env bash
# The pages that need PyTorch.
source testing/harness/shell.sh
source testing/manual/reader.sh
frame=$PWD/testing/manual/frame.py
python=$(<external/plait_torch/python)
export PYTHONPATH=$PWD/pytorch/package.tree

test_the_plugin_guide() {
  some_tests='COL-3,COL-11,NUM-2,NUM-5,NUM-8,NUM-11,DIS-3,DTH-1,REC-1,DEV-3' some_level=smoke
  PATH=${python%/*}:$PATH CFLAGS='-O1 -Wall -Wextra -Wno-missing-field-initializers -Werror' follow plugins.md
  says 'native         allreduce, send, recv' 'card 0.1.0: PARTIAL RUN' 'simulated accelerator' 'mine sums to 2.0'
  run 0 jq -c '[.backend, .native]' report.json
  says '["mine",["allreduce","send","recv"]]'
}

# The page's other sections need the frameworks, which tools/checks/frameworks installs.
test_the_first_program_for_frameworks() {
  sed '/^## /,$d' "$docs/frameworks.md" >opening.md
  fragments text opening.md
  PATH=${python%/*}:$PATH GLOO_SOCKET_IFNAME=lo docs=$PWD follow opening.md
  mapfile -t shown <opening.md.1
  says "${shown[@]}"
}

test_changing_the_members() {
  sed -n '/^## Changing the members/,/^### /p' "$docs/pytorch.md" >section.md
  fragments text section.md
  PATH=${python%/*}:$PATH PET_LOCAL_ADDR=127.0.0.1 docs=$PWD follow section.md
  mapfile -t shown <section.md.1
  says "${shown[@]}"
}

test_python_without_pytorch() {
  PATH=${python%/*}:$PATH follow python.md
  says 'rank 3 of 4 has [10. 10. 10.]' '[0 0 1 0 1 2]' '[2] is left of [0], among [3.]' 'rank 1 died' '2 ranks go on'
}

test_python_fragments() {
  fragments python "$docs"/{ddp,pytorch,rpc}.md
  rm pytorch.md.2  # A whole program, which test_changing_the_members runs.
  # The server's lines come before the blank one, and the client's after it.
  mkfifo started "done"
  { echo 'from plait import rpc' && sed '/^$/q' rpc.md.2 && echo 'open("started", "w").close(); open("done").read(); rpc.shutdown()'; } >worker0.py
  { echo 'import torch; from plait import rpc; open("started").read()' && sed '1,/^$/d' rpc.md.2 && echo 'open("done", "w")'; } >worker1.py
  rm rpc.md.2
  run 0 "$plait" run -n 2 -- env -u WORLD_SIZE sh -c 'exec "$0" worker$RANK.py' "$python"
  says client7 '[1] tensor([2.])'
  mv ddp.md.3 heal.py && mv ddp.md.4 ddp.md.3
  run 0 "$plait" run -n 2 --restart=1 -- "$python" heal.py
  does_not_say replaced
  run 0 "$plait" run -n 2 --keep-going -- "$python" "$frame"
  says '[0] ran all 5 fragments'
}

run_tests
