"""What an installation has, and where."""

# All that the conformance suite needs.
SUITE = {
    "//core:libplait.so": "lib/",
    "//plugins/shm:libplait_shm.so": "lib/plait/",
    "//testing/conformance": "libexec/plait/",
    "//testing/conformance:requirements": "libexec/plait/",
}

# The backends, and what a plugin or a program is built with. The tests in testing/ run on this.
SDK = SUITE | {
    "//core:include/plait/error.hpp": "include/plait/",
    "//core:include/plait/mutex.hpp": "include/plait/",
    "//core:include/plait/plait.h": "include/plait/",
    "//core:include/plait/plait.hpp": "include/plait/",
    "//core:include/plait/plugin.h": "include/plait/",
    "//plugins/example:libplait_example.so": "lib/plait/",
    "//plugins/gloo:gloo_engine.so": "lib/plait/",
    "//plugins/gloo:libplait_gloo.so": "lib/plait/",
    "//plugins/kit:include/plait/kit.h": "include/plait/",
    "//plugins/kit:matcher_headers": "include/plait/kit/",
    "//plugins/kit:sources": "share/plait/kit/",
    "//plugins/mpi:libplait_mpi.so": "lib/plait/",
    "//plugins/nccl:libplait_nccl.so": "lib/plait/",
    "//plugins/ucx:libplait_ucx.so": "lib/plait/",
}

INSTALLED = SDK | {
    "//ddp:archive": "lib/libplait_ddp.a",
    "//ddp:include/plait/ddp.hpp": "include/plait/",
    "//ddp/libtorch:headers": "include/plait/libtorch/",
    "//ddp/libtorch:sources": "share/plait/libtorch/",
    "//rpc:archive": "lib/libplait_rpc.a",
    "//rpc:headers": "include/plait/",
    "//rpc/libtorch:include/plait/libtorch/rpc.hpp": "include/plait/libtorch/",
    "//rpc/libtorch:sources": "share/plait/libtorch/",
    "//tools:gpu_check": "libexec/plait/",
    "//tools/benchmarks/drivers:installed": "libexec/plait/",
    "//tools/plait:cli": "bin/plait",
    "//tools/build:cmake": "lib/cmake/Plait/",
    "//tools/build:pkgconfig": "lib/pkgconfig/",
    "//tools/plait/new/templates:every": "share/plait/templates/every/",
    "//tools/plait/new/templates:ccl": "share/plait/templates/ccl/",
    "//testing/devices:for_template": "share/plait/templates/ccl/testing/devices/",
    "//plugins/example:example.c": "share/plait/templates/p2p/plugin.c",
    "@plait_bundled//:notices": "share/plait/licenses/",
    "@plait_bundled//:ucx": "lib/plait/ucx/",
}
