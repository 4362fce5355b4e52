load("@plait_mpi//:found.bzl", "MISSING", "ROOT")
load("//plugins/boundary:rules.bzl", "optional_plugin")
load("//testing/conformance:rules.bzl", "conformance_test")
load("//testing/harness:rules.bzl", "unless_missing")

optional_plugin(
    name = "mpi",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["'-DPLAIT_MPI_ROOT=\"%s\"'" % ROOT],
    local_defines = ["OMPI_SKIP_MPICXX"],
    missing = MISSING,
    visibility = ["//visibility:public"],
    deps = [
        "//plugins/boundary",
        "//plugins/boundary:matcher",
        "@plait_mpi//:library",
    ],
)

# Each test starts an mpirun, so the whole suite is left to tools/checks/release.
unless_missing(
    name = "conformance_test",
    args = [
        "--filter=P2P-*,COL-3,GRP-10,DTH-1,REC-1",
        "--ranks=3",
    ],
    missing = MISSING,
    plugin = ":libplait_mpi.so",
    rule = conformance_test,
)
