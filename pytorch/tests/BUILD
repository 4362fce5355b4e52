load("//plugins/nccl:missing.bzl", NCCL_MISSING = "MISSING")
load("//tools/build:cc.bzl", "plait_installed_binary")
load(":rules.bzl", "python_test")

python_test(name = "collectives_test")

python_test(name = "gloo_differential_test")

python_test(name = "works_test")

python_test(name = "groups_test")

python_test(name = "reconfigure_test")

python_test(name = "package_test")

python_test(name = "adapter_test")

python_test(name = "launch_test")

python_test(name = "replacing_test")

python_test(name = "ddp_test")

python_test(
    name = "ddp_bucket_allocator_test",
    data = ["ddp_test.py"],
)

python_test(
    name = "rpc_test",
    data = ["workers.py"],
)

python_test(
    name = "rpc_dynamic_test",
    data = ["workers.py"],
)

python_test(
    name = "rpc_autograd_test",
    data = ["workers.py"],
)

python_test(
    name = "rpc_differential_test",
    data = [
        "rpc_graphs.py",
        "rpc_messages.py",
        "workers.py",
    ],
)

python_test(
    name = "rpc_upstream_test",
    data = ["rpc_upstream_tests.txt"],
)

python_test(name = "ddp_training_test")

python_test(name = "ddp_uneven_test")

python_test(
    name = "ddp_healing_test",
    data = ["ddp_lives.py"],
)

python_test(
    name = "ddp_passes_test",
    data = ["ddp_test.py"],
)

python_test(
    name = "ddp_ecosystem_test",
    data = [
        "ddp_saved_at_1518c1d.pt",
        "ddp_test.py",
    ],
)

python_test(
    name = "ddp_differential_test",
    data = ["ddp_programs.py"],
)

python_test(
    name = "training_test",
    data = ["parallelisms.py"],
)

exports_files(["parallelisms.py"])

python_test(name = "upstream_test")

plait_installed_binary(
    name = "imaginary_device.so",
    srcs = ["imaginary_device.cc"],
    library_directory = "../package.tree/plait/_native/lib",
    linkshared = True,
    tags = ["manual"],
    deps = [
        "//core:headers",
        "@plait_torch//:library",
    ],
)

python_test(
    name = "device_test",
    data = [
        "collectives_test.py",
        "gpus.py",
        ":imaginary_device.so",
        "//testing/devices:libplait_imaginary.so",
    ],
)

python_test(
    name = "cuda_test",
    data = [
        "collectives_test.py",
        "cuda_arrays.py",
        "cuda_failures.py",
        "gpus.py",
        ":imaginary_device.so",
        "//testing/devices:gpu",
        "//testing/devices:over_nccl/libplait_imaginary.so",
    ],
    env = {
        "LD_LIBRARY_PATH": "testing/devices",
        "SIMULATED_GPU": ".",
    },
    missing = NCCL_MISSING,
)

python_test(
    name = "ddp_healing_cuda_test",
    data = [
        "ddp_lives.py",
        "gpus.py",
        ":imaginary_device.so",
        "//testing/devices:gpu",
        "//testing/devices:over_nccl/libplait_imaginary.so",
    ],
    env = {
        "LD_LIBRARY_PATH": "testing/devices",
        "SIMULATED_GPU": ".",
    },
    missing = NCCL_MISSING,
)
