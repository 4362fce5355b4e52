# Starts, watches and kills named copies of "${program[@]}" on the hosts. Sourced.
declare -A pids

# start NAME HOST [VARIABLE=VALUE]... [FLAG]...: its output goes to the file NAME.
start() {
  local name=$1 host=$2 variables=()
  shift 2
  while [[ ${1:-} == [A-Z]* ]]; do variables+=("$1") && shift; done
  : >"$name"
  mkfifo "$name.pid"
  on "$host" env "${variables[@]}" sh -c 'echo $$ >"$0"; exec "$@"' "$name.pid" "${program[@]}" "$@" >"$name" 2>&1 &
  disown
  pids[$name]=$(<"$name.pid")
  rm "$name.pid"
}

# start_job PREFIX "HOST HOST..." [VARIABLE=VALUE]... [FLAG]...: the names are PREFIX0 and so on.
start_job() {
  local places=($2) rank
  for rank in "${!places[@]}"; do
    start "$1$rank" "${places[rank]}" RANK="$rank" WORLD_SIZE=${#places[@]} "${@:3}"
  done
}

# becomes NAME TEXT: waits for its last line to hold that.
becomes() {
  local deadline=$((SECONDS + 40))
  until [[ $(tail -n1 "$1") == *"$2"* ]]; do
    ((SECONDS < deadline)) || { fail "$1 never says \"$2\":"$'\n'"$(<"$1")" && return; }
    sleep 0.02
  done
}

end() {
  local name
  for name in "$@"; do
    kill -KILL "${pids[$name]}"
    while [[ -e /proc/${pids[$name]} ]]; do sleep 0.01; done
  done
}
