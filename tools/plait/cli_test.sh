#!/usr/bin/env bash
source testing/harness/shell.sh
faulty=$PWD/testing/plugins/libplait_faulty.so

is_running() { [[ -e /proc/$1 && $(<"/proc/$1/stat") != *') Z '* ]]; }

test_usage() {
  run 0 "$plait" --help
  says info run conform bench trace
  run 2 "$plait" frobnicate
  says 'unknown command "frobnicate"'
  run 0 "$plait" run --help
  says --keep-going
  run 2 "$plait" info --ranks=2
  says 'unknown flag --ranks=2'
}

test_info() {
  run 0 "$plait" info
  says 'Backends: example, gloo, mpi, nccl, shm, ucx' peer_isolation inline_bytes=
  run 0 "$plait" INFO ' Example '
  says 'native         send, recv' 'core-built     barrier, broadcast'
  run 2 "$plait" info nonesuch
  says 'unknown backend "nonesuch"' 'example, gloo, mpi, nccl, shm, ucx'
  FAULT=no_hardware run 2 "$plait" info "$faulty"
  says 'no card is fitted' '\x1b[31m'
}

test_info_goes_on_past_a_broken_plugin() {
  echo 'not a plugin' >libplait_junk.so
  FAULT=crashes_on_load PLAIT_PLUGIN_PATH=$PWD:${faulty%/*} run 0 "$plait" info
  says 'cannot load the plugin' 'was killed by SIGABRT' 'shm 0.'
}

test_run_sets_the_variables_and_labels_lines() {
  run 0 "$plait" run -n 2 -- sh -c \
    'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR ${#PLAIT_JOB_SECRET}"; printf "$1" >&2' - 'a b'
  says '[0] 0 0 2 127.0.0.1 32' '[1] 1 1 2 127.0.0.1 32' $'[0] a b' $'[1] a b'
  PLAIT_JOB_SECRET='my own secret' run 0 "$plait" run -n 1 printenv PLAIT_JOB_SECRET
  says '[0] my own secret'
  [[ $(echo piped | "$plait" run -n 2 cat) == '[0] piped' ]] || fail 'rank 0 alone should have the input'
}

test_run_refuses_bad_usage() {
  run 2 "$plait" run -n 0 true
  says '-n has "0"'
  run 2 "$plait" run -n 2
  says 'an argument is missing'
  run 2 "$plait" run -n 2 ./absent
  says 'cannot run ./absent: No such file'
}

test_run_reports_the_first_failure_and_leaves_nothing() {
  mkfifo started
  run 7 "$plait" run -n 2 -- sh -c '
    if [ "$RANK" = 1 ]; then read -r _ <started; exit 7; fi
    setsid sleep 300 & echo $! >orphan; echo $$ >rank; echo >started; exec sleep 300'
  says 'rank 1 was the first to fail: it exited with code 7'
  does_not_say 'rank 0'
  for pid in $(<orphan) $(<rank); do ! is_running "$pid" || fail "process $pid was left"; done
}

# A shell makes the reader of `> >(tee log)` a child of `plait`. This one reads only afterwards.
test_run_spares_a_child_that_it_came_with() {
  mkfifo ended copied
  exec 3<>ended 4<>copied
  (exec "$plait" run -n 1 echo kept > >(read -r -t 30 <&3; cat >&4))
  echo >&3
  read -r -t 10 output <&4 || output=
  exec 3>&- 4>&-
  says '[0] kept'
}

test_run_keeps_going_only_while_some_rank_succeeds() {
  run 0 "$plait" run -n 2 --keep-going -- sh -c 'exit $RANK'
  run 3 "$plait" run -n 2 --keep-going -- sh -c 'exit 3'
}

# The start of a rank's script. `tell` reports as the core does, and `life` is like 1.0 or 1.2.
lives='life=$RANK.$PLAIT_RESTART_COUNT
  tell() { echo "$1 $RANK $PLAIT_RESTART_COUNT" >"$PLAIT_LAUNCHER_PIPE"; touch "told$life"; }
  after() { until [ -e "$1" ]; do sleep 0.01; done; }
'

# run_lives CODE CASES FLAGS...: runs two ranks, whose lives each do their case.
run_lives() {
  cd "$(mktemp -d -p "$PWD")" || return
  run "$1" timeout -s KILL 60 "$plait" run -n 2 "${@:3}" -- sh -c "$lives case \$life in $2; esac"
}

test_run_replaces_a_rank_with_its_like() {
  run_lives 0 '1.0) echo $$ >survivor; after 0.2; echo $$ | cmp - survivor ;;
    0.*) env | grep -v ^PLAIT_RESTART_COUNT= | sort >new; mv new $life
      [ $life = 0.0 ] && kill -KILL $$; [ $life = 0.2 ] || exit 3' --restart=2
  says 'rank 0 was killed by SIGKILL, and is replaced (restart 1 of 2)' 'code 3, and is replaced (restart 2 of 2)'
  cmp 0.0 0.2 || fail 'a replacement should have the same environment'
  [[ ! -e $(sed -n 's/^PLAIT_LAUNCHER_PIPE=//p' 0.0) ]] || fail 'the pipe was left'
  run 0 "$plait" run -n 1 printenv PLAIT_RESTART_COUNT
  says '[0] 0'
  for count in -1 many '' 99999999999; do
    run 2 "$plait" run -n 1 --restart="$count" true
    says "--restart has \"$count\""
  done
}

test_run_counts_the_restarts_of_all_ranks_together() {
  run_lives 4 '0.0) exit 3 ;; 0.1) touch back; exec sleep 300 ;; 1.0) after back; exit 4' --restart=1
  says 'rank 1 exited with code 4, and is not replaced: no restart is left'
  run_lives 0 '0.0) exit 3 ;; 0.1) touch back; after gone; sleep 1.2; echo went on ;;
    1.0) after back; touch gone; exit 4' --restart=1 --keep-going
  says '[0] went on'
}

test_run_ends_a_replacement_that_comes_too_late() {
  local rest='0.0) tell member; after told1.1 ;; 1.1) tell waiting; exec sleep 300'
  run_lives 0 '1.0) tell member; after told0.0; kill -KILL $$ ;;'"$rest" --restart=5
  says 'rank 1 was replaced, but the job ended before' 'never listen and admit'
  # A fault of the program's own, as in saving the result, must not pass for success.
  run_lives 3 '1.0) tell member; after told0.0; exit 3 ;;'"$rest" --restart=5
  # Nor must the loss of the rank that usually saves it.
  run_lives 137 '0.0) tell member; after told1.0; kill -KILL $$ ;;
    1.0) tell member; after told0.1 ;; 0.1) tell waiting; exec sleep 300' --restart=5
}

test_run_waits_for_a_replacement_that_has_joined() {
  run_lives 0 '0.0) tell member; after told1.1 ;; 1.0) after told0.0; exit 3 ;;
    1.1) tell waiting; tell member; sleep 0.3; echo saved' --restart=5
  says '[1] saved'
}

test_run_ends_when_no_member_is_left() {
  run_lives 4 '0.0) tell member; after told1.1; exit 4 ;; 1.0) tell member; after told0.0; exit 3 ;;
    1.1) tell waiting; exec sleep 300' --restart=5
  says 'rank 0 exited with code 4, and is not replaced: no rank is left to join'
}

test_run_ends_when_a_rank_fails_before_the_job_has_started() {
  run_lives 3 '0.0) exec sleep 300 ;; 1.0) exit 3 ;; 1.1) tell waiting; exec sleep 300' --restart=5
  says 'rank 1 failed before the job had started'
}

test_run_replaces_nobody_after_an_interruption() {
  setsid "$plait" run -n 2 --restart=5 -- sh -c "$lives"'
    case $life in 0.0) trap "sleep 0.4; exit 0" TERM ;; *.1) exit 0 ;; esac
    tell member; while :; do sleep 0.01; done' >log 2>&1 &
  until [[ -e told0.0 && -e told1.0 ]]; do sleep 0.01; done
  kill -TERM -- "-$!"
  wait $!
  (($? == 143)) || fail 'it should exit as rank 1 did'
  output=$(<log)
  does_not_say replaced
}

# signal_job SETUP SIGNAL...: signals a launcher once its rank is ready, and leaves its output.
signal_job() {
  mkfifo ready
  bash -c "$1"'; exec "$@"' - "$plait" run -n 1 -- sh -c \
    'trap "echo got USR1" USR1; trap "echo got TERM; exit 0" TERM; echo >ready; while :; do sleep 0.01; done' >log &
  read -r <ready
  for signal in "${@:2}"; do kill "-$signal" $!; done
  wait $! || fail "the launcher exited with $?"
  output=$(<log)
}

test_run_forwards_signals() {
  signal_job : USR1 TERM
  says 'got USR1' 'got TERM'
}

test_run_keeps_ignoring_what_it_was_told_to() {
  signal_job 'trap "" HUP CHLD' HUP TERM
  says 'got TERM'
}

# start_counting [WRAPPER]: starts a launcher as the leader of a process group. Its rank names each
# SIGTERM and SIGUSR1 on descriptor 3, and exits at SIGUSR2.
start_counting() {
  mkfifo said
  setsid "$plait" run -n 1 -- "$@" sh -c 'exec 2>/dev/null
    trap "echo TERM >said" TERM; trap "echo USR1 >said" USR1; trap over=1 USR2
    echo ready; until [ "$over" ]; do sleep 0.01; done; exit 0' >said &
  launcher=$!
  exec 3<said
  hear '[0] ready'
}

hear() {
  read -r -t 30 output <&3
  [[ $output == "$1" ]] || fail "the rank should have said $1, not \"$output\""
}

# Fails if the rank was killed, or has any more to say.
finish_counting() {
  kill -USR2 "$launcher"
  wait "$launcher" || fail "the launcher exited with $?"
  output=$(cat <&3)
  [[ -z $output ]] || fail "the rank also said: $output"
}

test_run_does_not_repeat_a_signal_to_its_process_group() {
  start_counting
  # Stopped, so that a forwarded signal cannot merge with the first.
  kill -STOP "$launcher"
  kill -TERM -- "-$launcher"
  hear TERM
  kill -CONT "$launcher"
  finish_counting
}

test_run_takes_signals_in_a_row_as_one_request() {
  start_counting
  # As `timeout` sends them.
  kill -TERM "$launcher" "-$launcher" "$launcher"
  hear TERM
  finish_counting
}

test_run_forwards_a_signal_to_ranks_outside_its_process_group() {
  start_counting setsid
  kill -TERM -- "-$launcher"
  hear TERM
  finish_counting
}

test_run_kills_when_asked_again() {
  start_counting
  kill -USR1 "$launcher"
  hear USR1
  kill -TERM "$launcher"
  hear TERM
  kill -TERM "$launcher"
  wait "$launcher"
  (($? == 137)) || fail 'the rank should have got SIGKILL'
}

test_run_forwards_a_signal_that_was_sent_by_name() {
  start_counting
  # As pkill does, without and with -f, but only to this job.
  for file in comm cmdline; do
    for pid in $(grep -ls "^PPid:.$launcher\$" /proc/[0-9]*/status | cut -d / -f 3) "$launcher"; do
      if grep -q plait "/proc/$pid/$file"; then kill -USR1 "$pid"; fi
    done
    hear USR1
  done
  finish_counting
}

# A rank whose handler of SIGTERM says "saving", and "saved" once it has read a line from disk.
write_saver() {
  mkfifo said disk
  cat >saver <<'END'
trap 'echo saving >said; read -r _ <disk; echo saved >said; exit 0' TERM
echo ready
while :; do sleep 0.01; done 2>/dev/null
END
}

# expect_whole_save CODE: the launcher says that it waits, and does.
expect_whole_save() {
  hear saving
  until [[ $output == *'interrupt again'* ]]; do
    read -r -t 30 output <&4 || { fail 'the launcher should say that it is waiting' && break; }
  done
  echo >&5
  hear saved
  wait "$launcher"
  (($? == $1)) || fail "the launcher should have exited with $1"
}

# start_saving OUTPUT ARGUMENTS...: starts `plait run`, with its errors on descriptor 4.
start_saving() {
  mkfifo errors
  exec 3<>said 4<>errors 5<>disk
  setsid "$plait" run "${@:2}" >"$1" 2>errors &
  launcher=$!
}

test_run_lets_a_rank_save_though_another_exits_at_the_signal() {
  write_saver
  start_saving said -n 2 -- sh -c '[ "$RANK" = 0 ] && exec sh saver; exec sleep 300'
  hear '[0] ready'
  kill -TERM "$launcher"
  expect_whole_save 143
}

test_run_lets_a_program_save_though_its_wrapper_exits_at_the_signal() {
  for group in '' -; do
    cd "$(mktemp -d -p .)" && write_saver
    start_saving said -n 1 -- sh -c 'sh saver; echo done'
    hear '[0] ready'
    kill -TERM -- "$group$launcher"
    expect_whole_save 143
  done
}

test_run_leaves_a_daemon_to_a_rank_that_saves() {
  write_saver
  sed -i 's/echo saved/kill -0 $(cat daemon) \&\& &/' saver
  start_saving said -n 2 -- sh -c '[ "$RANK" = 1 ] && exec sleep 300
    (sleep 300 & echo $! >daemon); exec sh saver'
  hear '[0] ready'
  kill -TERM "$launcher"
  expect_whole_save 143
  ! is_running "$(<daemon)" || fail 'the daemon was left'
}

# As when Ctrl-C ends the `tee` that reads the output.
test_run_lets_a_rank_save_though_its_reader_exits_at_the_signal() {
  write_saver
  sed -i 's/echo saving/echo to nobody; &/' saver
  mkfifo out
  start_saving out -n 1 -- sh saver
  read -r <out
  kill -TERM "$launcher"
  expect_whole_save 141
}

test_run_takes_signals_while_nobody_reads() {
  mkfifo said out
  exec 3<>said 4<>out
  # It is more than the rank's pipe holds, so by its end the launcher has a line too long for `out`.
  "$plait" run -n 1 -- sh -c 'trap "echo TERM >said" TERM
    head -c 131072 /dev/zero; echo ready >said; while :; do sleep 0.01; done' >out &
  launcher=$!
  hear ready
  kill -TERM "$launcher"
  hear TERM
  kill -TERM "$launcher"
  wait "$launcher"
  (($? == 137)) || fail 'the rank should have got SIGKILL'
}

test_run_works_with_its_output_closed() {
  run 3 timeout -s KILL 30 sh -c 'exec "$@" >&- 2>&-' - "$plait" run -n 1 -- sh -c 'echo line; exit 3'
}

test_run_ends_when_its_reader_does() {
  "$plait" run -n 2 -- sh -c 'trap "" PIPE; while :; do echo line; done' | head -n 1 >/dev/null
  ((PIPESTATUS[0] == 141)) || fail 'it should exit as for SIGPIPE'
}

test_bench() {
  run 0 "$plait" bench SHM --ranks 3 --ops=' All ' --sizes=3kib --memory=Shared --csv
  says $'op,bytes,microseconds,algbw_GBps,busbw_GBps\nallreduce,3072,' alltoall,3072, sendrecv, barrier,0,
  for type in float16 BFloat16; do run 0 "$plait" bench shm --ranks=3 --type=$type --sizes=1000; done
  run 0 "$plait" bench shm --ranks=4 --sizes=64K --csv
  awk -F, 'NR == 2 { exit !($4 > 0 && ($2 / $3 / 1000 / $4 - 1) ^ 2 < 1e-2 && ($5 / $4 - 1.5) ^ 2 < 1e-2) }' \
    <<<"$output" || fail "the bandwidths do not follow from the time: $output"
}

test_bench_times_late_ranks_and_empty_caches() {
  run 0 "$plait" bench shm --ranks=3 --ops=all --sizes=1K --late-us=200 --batches=1 --distance --csv
  says $'busbw_GBps,distance_ns\nallreduce,1024,' barrier,0,
  awk -F, 'NR > 1 && !(NF == 6 && $6 > 0) { exit 1 }' <<<"$output" || fail "a row has no distance: $output"
  # The calls cannot end before the late rank has arrived five times.
  run 124 timeout 1 "$plait" bench shm --sizes=64 --late-us=2000000 --batches=1
  run 0 "$plait" bench shm example --sizes=4K --cold --batches=1 --csv
  says $',shm\nallreduce,4096,'
  run 2 "$plait" bench shm --late-us=-1
  says '--late-us is -1'
  run 2 "$plait" bench shm --batches=0
  run 2 "$plait" bench shm example --distance
  says 'one backend'
}

test_bench_gives_a_rank_several_cores() {
  local cores=$(nproc)
  run 0 "$plait" bench shm --ranks=1 --cores-per-rank="$cores" --ops=allgather --sizes=1M --batch-ms=1
  run 2 "$plait" bench shm --ranks=1 --cores-per-rank=$((cores + 1))
  says "from 1 to $cores"
  run 2 "$plait" run -n 2 -- "$plait" bench shm --cores-per-rank=2
  says 'the launcher places the ranks'
}

test_bench_plots_several_backends_and_shows_one_that_fails() {
  cp "$faulty" 'libplait_<b>,"x".so'
  FAULT=none run 2 "$plait" bench shm,absent './libplait_<b>,"x".so' --sizes=64,4K --csv --report=plots.html
  says $'busbw_GBps,backend\nallreduce,64,' $',shm\n' ',"./libplait_<b>,""x"".so"'
  run 0 cat plots.html
  says 'Failed: absent' 'unknown backend' 'Latency' 'Bus bandwidth' '<title>shm, 4 KiB: ' 'libplait_&#60;b&#62;'
  does_not_say 'libplait_<b>'
  (($(grep -o '<circle' plots.html | wc -l) == 8)) || fail 'two plots should each have four points'
  run 2 "$plait" bench shm --report=plots.png
  says 'end its name in .html'
}

test_bench_checks_its_results_and_its_input() {
  # The fault takes messages of 4096 bytes, and the mismatch check would add a header to them.
  FAULT=corrupt_collectives run 1 "$plait" bench "$faulty" --sizes=4K --options=check=off
  says 'allreduce of 4096 bytes is wrong' 'element 1 '
  run 2 "$plait" bench shm --sizes=64X
  says '"64x" is not a size'
  run 2 "$plait" bench shm --sizes=100T
  says 'has memory for'
  run 2 "$plait" bench shm --ops=allredux
  says '"allredux"' reduce_scatter
  run 2 "$plait" bench shm --options=colour=blue
  says 'unknown option "colour"'
}

test_trace_refuses_what_it_cannot_use() {
  run 2 "$plait" trace absent
  says 'not a directory'
  echo '{"format":' >plait-1-0.json
  mkfifo plait-1-1.json
  run 2 timeout 10 "$plait" trace .
  says 'Skipped ./plait-1-0.json' 'plait-1-1.json: it cannot be read' 'has no dumps'
}

run_tests
