# Functions that install what a script needs, once. Sourced by tools/bazel and its siblings.

PLAIT_CACHE=${PLAIT_CACHE:-${XDG_CACHE_HOME:-${HOME:?set HOME or PLAIT_CACHE}/.cache}/plait}

say() { echo "plait: $*" >&2; }
die() {
  say "$*"
  exit 2
}
have() { command -v "$1" >/dev/null 2>&1; }

# with_lock FILE COMMAND...: runs one installation at a time. Its output goes to standard error.
with_lock() {
  mkdir -p "$(dirname "$1")" || die "cannot write to $PLAIT_CACHE; set PLAIT_CACHE"
  (
    flock --nonblock 9 || { say "waiting for another installation" && flock 9; }
    "${@:2}" </dev/null >&2 9>&-
  ) 9>"$1"
}

# need_packages PACKAGE=FILE...: installs each Debian package whose FILE is missing. FILE is a
# command, an absolute path, or a header in angle brackets.
need_packages() {
  local entry file missing=()
  for entry; do
    file=${entry#*=}
    if [[ $file == \<* ]]; then
      file=${file:1:-1}
      [[ -e /usr/include/$file || -e /usr/local/include/$file ]] && continue
    elif have "$file" || [[ $file == /* && -e $file ]]; then
      continue
    fi
    missing+=("${entry%%=*}")
  done
  ((${#missing[@]})) || return 0

  have apt-get || die "install your distribution's equivalents of these Debian packages," \
    "then run this again: ${missing[*]}"
  local install="apt-get update -qq && apt-get install -y -qq --no-install-recommends ${missing[*]}"
  local as_root=()
  if (($(id -u) != 0)); then
    have sudo && sudo -n true 2>/dev/null ||
      die "system packages are missing. Run this, then try again:" \
        $'\n\n'"    sudo sh -c '$install'"$'\n'
    as_root=(sudo -n)
  fi
  say "installing system packages: ${missing[*]}"
  # apt-get fails if another is running.
  with_lock "$PLAIT_CACHE/apt.lock" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive sh -c "$install" ||
    die "could not install ${missing[*]}"
}

# want_packages PACKAGE=FILE...: as need_packages, but the script goes on without them.
want_packages() {
  local entry mark
  for entry; do
    mark=$PLAIT_CACHE/without-${entry%%=*}
    [[ -e $mark ]] || (need_packages "$entry") && continue
    say "going on without ${entry%%=*}; install it, or delete $mark to try again"
    mkdir -p "$PLAIT_CACHE" && touch "$mark"
  done
}

conda_tool() {
  local tool
  for tool in micromamba mamba conda; do
    have "$tool" && echo "$tool" && return
  done
  return 1
}

# install_once DIR COMMAND...: runs COMMAND to fill DIR, unless an earlier run finished doing so.
install_once() {
  [[ -e $1/.complete ]] || with_lock "$1.lock" fill_unless_complete "$@" || die "could not install into $1"
}

fill_unless_complete() {
  local dir=$1
  shift
  [[ -e $dir/.complete ]] && return
  rm -rf "$dir"
  "$@" && touch "$dir/.complete"
}

create_conda_prefix() {
  local dir=$1 tool spec from_conda=() from_pip=()
  shift
  tool=$(conda_tool) || die "install micromamba, mamba or conda, which is needed for: $*"
  say "installing $* from conda-forge into $dir"
  for spec; do
    if [[ $spec == pip:* ]]; then from_pip+=("${spec#pip:}"); else from_conda+=("$spec"); fi
  done
  "$tool" create --quiet --yes --prefix "$dir" --override-channels --channel conda-forge "${from_conda[@]}" &&
    { ((${#from_pip[@]} == 0)) || "$dir/bin/python" -m pip install --quiet --root-user-action=ignore "${from_pip[@]}"; }
}

# need_conda_prefix NAME SPEC...: installs the packages into the cache and prints their prefix. A
# SPEC that begins with pip: comes from PyPI.
need_conda_prefix() {
  local dir=$PLAIT_CACHE/$1
  shift
  install_once "$dir" create_conda_prefix "$dir" "$@"
  echo "$dir"
}

# The PyTorch that tests use, with the tools that check Python.
need_pytorch() {
  need_conda_prefix torch-2.14.1 python=3.13 pytorch-cpu=2.14.1 pip setuptools \
    pip:mypy==2.5.0 pip:ruff==0.17.8 pip:expecttest==0.3.0 pip:scikit-learn==1.10.0
}

need_openmpi() { need_conda_prefix openmpi-5.0.11 openmpi=5.0.11; }
