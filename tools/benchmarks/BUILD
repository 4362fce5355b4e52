load("//testing/harness:rules.bzl", "plait_shell_test")

plait_shell_test(
    name = "turns_test",
    data = glob(["racing/*.py"]),
)
