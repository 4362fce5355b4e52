#!/usr/bin/env bash
# libtorch exports another Gloo. Preloading it puts that ahead of the plugin's, as linking it does.
source testing/harness/shell.sh
pytorch=$(<external/plait_pytorch/prefix)
[[ -n $pytorch ]] || skip_for_lack 'PyTorch needs micromamba, mamba or conda'
libtorch=$pytorch/lib/libtorch_cpu.so

beside_libtorch() {
  "$plait" run -n 2 -- env LD_PRELOAD="$pytorch/lib/libstdc++.so.6 $libtorch ${ALSO:-}" "$plait" bench "$1" --sizes=64,1M \
    --ops=allreduce,sendrecv
}

test_the_plugin_works_beside_it() {
  run 0 beside_libtorch gloo
  says sendrecv
}

test_so_it_does_with_another_allocator() {
  local allocator=$(ls /usr/lib/*/libjemalloc.so.2 2>/dev/null)
  [[ -n $allocator ]] || skip_for_lack 'libjemalloc2 is not installed'
  ALSO=$allocator run 0 beside_libtorch gloo
}

# How many of Gloo's references end up in libtorch when the backend loads. The loader makes one copy
# of an inline constant whatever the binding, which does no harm.
misbound() {
  LD_PRELOAD="$pytorch/lib/libstdc++.so.6 $libtorch" LD_DEBUG=bindings "$plait" info "$1" 2>&1 |
    grep -v kDefaultTimeout | grep -cE 'file \S*(libgloo|gloo_engine)\.so\S* .* to \S*libtorch_cpu.*symbol .*4gloo'
}

test_the_two_are_kept_apart_as_they_would_not_be_in_any_other_plugin() {
  (($(misbound gloo) == 0)) || fail 'the two are mixed'
  # A Gloo that is linked into the engine is hidden there, however the engine is loaded.
  [[ $(ldd "$tree/lib/plait/gloo_engine.so") == *libgloo* ]] || return 0
  (($(misbound "$tree/lib/plait/gloo_engine.so") > 0)) || fail 'libtorch has no Gloo to get in the way'
}

run_tests
