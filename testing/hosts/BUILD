load("//plugins/nccl:missing.bzl", "MISSING")
load("//testing/harness:rules.bzl", "unless_missing")
load("//tools/build:cc.bzl", "plait_cc_binary")
load(":rules.bzl", "hosts_test")

exports_files(
    [
        "harness.sh",
        "hosts.sh",
    ],
    visibility = ["//:project"],
)

plait_cc_binary(
    name = "member",
    testonly = True,
    srcs = ["member.cc"],
    visibility = ["//:project"],
    deps = [
        "//core:plait",
        "//testing/conformance:exercise",
        "//third_party:gflags",
    ],
)

[plait_cc_binary(
    name = name,
    testonly = True,
    srcs = [name + ".cc"],
    deps = [
        "//core:plait",
        "//third_party:gflags",
    ],
) for name in ("all_pairs", "grower")]

[hosts_test(
    name = name,
    data = [
        ":all_pairs",
        "@plait_ucx_1_22//:prefix",
    ],
    tags = tags,
) for name, tags in [
    ("limits_test", []),
    ("networks_test", []),
    # For tools/checks/release.
    (
        "scale_test",
        ["manual"],
    ),
]]

hosts_test(name = "choice_test")

hosts_test(name = "cut_test")

hosts_test(
    name = "growth_test",
    data = [
        "lives.sh",
        ":grower",
    ],
)

hosts_test(
    name = "identity_test",
    data = [
        "@plait_mpich//:prefix",
        "@plait_openmpi//:prefix",
    ],
)

hosts_test(
    name = "proxy_test",
    data = ["proxy.py"],
)

hosts_test(name = "strangers_test")

[hosts_test(
    name = name + "_chaos_test",
    # Flags given to `bazel run` come after these, and replace them.
    args = [
        "--backend=" + backend,
        "--trials=6",
        "--healing_trials=2",
        "--patience_ms=1500",
    ],
    data = ["//testing/chaos:driver"],
    script = "chaos_test.sh",
) for name, backend in [
    ("auto", "auto"),
    ("gloo", "gloo"),
]]

# For tools/checks/pytorch.
hosts_test(
    name = "pytorch_test",
    data = [
        "//pytorch:package",
        "//pytorch/tests:parallelisms.py",
        "@plait_torch//:python",
    ],
    tags = ["manual"],
)

# For tools/checks/healing.
hosts_test(
    name = "training_test",
    data = [
        "lives.sh",
        "trainer.py",
        "//pytorch:package",
        "@plait_torch//:python",
    ],
    tags = ["manual"],
)

hosts_test(name = "start_test")

hosts_test(
    name = "two_by_two_conformance_test",
    args = [
        "1,1,2,2",
        "shm+ucx",
        # Each plugin's own test has these, and tools/checks/release has them across hosts too.
        "--filter=-AGE-*,-PLG-*,-PRC-*,-COL-[2-9],-NUM-*,-CTX-*,-RPC-*",
    ],
    script = "conformance_test.sh",
)

hosts_test(
    name = "one_two_three_conformance_test",
    args = [
        "1,2,2,3,3,3",
        "shm+gloo",
        # tools/checks/release runs the rest.
        "--filter=COL-*,DTH-1,GRP-4,NUM-7,P2P-1,P2P-8,REC-2",
    ],
    script = "conformance_test.sh",
)

hosts_test(
    name = "auto_conformance_test",
    args = [
        "1,1,2",
        "auto",
        # two_by_two_conformance_test runs the rest, on what auto chooses here.
        "--filter=DIS-5,DTH-7,GRP-2,P2P-8",
    ],
    script = "conformance_test.sh",
)

unless_missing(
    name = "nccl_test",
    data = ["//testing/devices:gpu"],
    missing = MISSING,
    rule = hosts_test,
)
