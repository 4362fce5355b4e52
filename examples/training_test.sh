#!/usr/bin/env bash
source testing/harness/shell.sh
examples=$PWD/examples
python=$(<external/plait_torch/python)
export PYTHONPATH=$PWD/pytorch/package.tree PYTHONDONTWRITEBYTECODE=1 OMP_NUM_THREADS=1
sklearn=$("$python" -c 'from importlib.util import find_spec; print(find_spec("sklearn").origin)' 2>/dev/null) ||
  skip_for_lack "$python has no scikit-learn"

ends_above_95_percent() {
  grep -qE 'epoch 20: held-out accuracy (95\.[1-9]|9[6-9]\.|100\.)' <<<"$output" || fail "it is not:"$'\n'"$output"
  tail -1 <<<"$output"
}

test_digits_in_cpp() {
  zcat "${sklearn%/*}/datasets/data/digits.csv.gz" >digits.csv
  PLAIT_PLUGIN_PATH=$tree/lib/plait run 0 "$plait" run -n 3 -- "$examples/digits" digits.csv
  ends_above_95_percent
  sed -i '7s/,/,x/' digits.csv
  run 1 "$examples/digits" digits.csv
  says 'digits.csv:7: expected 65 numbers'
}

# A rank whose momentum had not been handed over would diverge, which the next regrouping reports.
test_digits_in_cpp_heal() {
  zcat "${sklearn%/*}/datasets/data/digits.csv.gz" >digits.csv
  mkfifo lines
  PLAIT_PLUGIN_PATH=$tree/lib/plait "$plait" run -n 3 --restart=2 -- sh -c 'echo $$ >$RANK; exec "$@"' - \
    "$examples/digits" digits.csv 4000 >lines 2>&1 &
  exec 3<lines
  await() {
    until [[ $output == *"$1"* ]]; do read -r -t 60 output <&3 || { fail "no line had: $1" && return 1; }; done
  }
  output=
  await 'epoch 10:' && for rank in 0 1; do
    kill -KILL "$(<$rank)"
    await "[$rank] joined" && await 'on 3 ranks' && output= && await 'on 3 ranks' || break
    [[ $output =~ accuracy\ (9[0-9]|100) ]] || fail "the model was lost: $output"
  done
  kill $!
  cat <&3 >/dev/null
}

test_digits_in_python_heal() {
  cat >doomed.py <<'END'
import itertools, os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

if os.environ["RANK"] == os.environ["PLAIT_RESTART_COUNT"] == "0":
    steps = itertools.count()
    register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), 9) if next(steps) == 560 else None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
END
  run 0 "$plait" run -n 2 --restart=1 -- "$python" doomed.py "$examples/digits.py" --min-size=2
  says 'rank 0 was killed by SIGKILL, and is replaced' 'step 561 has 2 ranks, since 1 joined'
  ends_above_95_percent
}

loss_falls_tenfold() {
  awk '/ loss / { last = $NF; if (first == "") first = last } END { exit !(last < first / 10) }' <<<"$output" ||
    fail "it does not:"$'\n'"$output"
}

test_pipeline() {
  PLAIT_PLUGIN_PATH=$tree/lib/plait run 0 "$plait" run -n 2 -- "$examples/pipeline"
  loss_falls_tenfold
}

test_parameter_server() {
  run 0 "$plait" run -n 3 -- "$python" "$examples/parameter_server.py"
  loss_falls_tenfold
}

test_remote_embedding() {
  run 0 "$plait" run -n 3 -- "$python" "$examples/remote_embedding.py"
  loss_falls_tenfold
}

run_tests
