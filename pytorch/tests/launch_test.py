"""How plait.launch reaches a program's processes. replacing_test has what it then does there."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
import venv
from pathlib import Path

INSTALLED = Path(importlib.util.find_spec("plait").origin).parents[1]

# Importing PyTorch takes seconds. Plait finds this stand-in too old, and says so where it would
# have made a group.
TORCH = {
    "torch/__init__.py": """
__version__ = "1.0"

def is_on_plait():
    from torch.distributed import distributed_c10d
    try:
        return distributed_c10d._new_process_group_helper()
    except Exception as error:
        return "Plait needs PyTorch" in str(error) or error
""",
    "torch/distributed.py": """
class distributed_c10d:
    _new_process_group_helper = lambda: False
class Backend:
    register_backend = lambda *args, **kwargs: None
is_available = lambda: True
""",
}
PROBE = "import torch; print(torch.is_on_plait())"

SELF_PORTRAIT = """
import atexit, pickle, sys
class Thing: pass
main = sys.modules["__main__"]
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through, sorted(vars(main)))
print(__name__, vars(main).get("__file__"), __package__, __spec__ and __spec__.name)
print(set(sys.modules) & {"plait", "torch", "typing"}, sys.modules.get("sitecustomize"))
atexit.register(lambda: print(pickle.dumps(Thing())))
sys.exit(7)
"""

WORKERS = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank):
    dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=4)
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(total := torch.ones(1))
    carriers = [each.name for each in profile.function_events if ":all_reduce" in each.name]
    sys.stdout.write(f"{dist.get_backend()} {total.item()} {carriers}\\n")
    sys.stdout.flush()
    dist.destroy_process_group()

if __name__ == "__main__":
    ways = enumerate(["fork", "spawn", "forkserver"], 1)
    children = [mp.get_context(way).Process(target=work, args=(rank,)) for rank, way in ways]
    for child in children:
        child.start()
    work(0)
    for child in children:
        child.join()
"""


class LaunchTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        self.python, self.environment = sys.executable, dict(os.environ)

    def write(self, name, text, mode=0o644):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def run_python(self, *arguments, code=0, **variables):
        done = subprocess.run(
            [self.python, *arguments],
            cwd=self.directory,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=200,
        )
        self.assertEqual(done.returncode, code, done.stdout + done.stderr)
        self.errors = done.stderr
        return done.stdout

    def launch(self, *arguments, **others):
        return self.run_python("-m", "plait.launch", *arguments, **others)


class WithPyTorch(LaunchTest):
    def test_workers_of_every_start_method(self):
        self.write("workers.py", WORKERS)
        output = self.launch("workers.py", self.directory / "store")
        self.assertEqual(output, "gloo 4.0 ['plait:all_reduce']\n" * 4)
        said = [line for line in self.errors.splitlines() if line.startswith("plait")]
        self.assertEqual(said, ["plait: this job of 4 ranks runs on shm, in place of gloo"])


class OnPythonPath(LaunchTest):
    def setUp(self):
        super().setUp()
        venv.create(self.directory / "env", symlinks=True)
        self.python = str(self.directory / "env/bin/python")
        (self.site,) = self.directory.glob("env/lib/python3.??/site-packages")
        for name, text in TORCH.items():
            self.write(self.site / name, text)
        self.write("probe.py", PROBE)
        self.tree = self.choose_tree()
        self.tree.mkdir(exist_ok=True)
        for name in ("plait", "plait.pth", "_plait_startup.py"):
            (self.tree / name).symlink_to(INSTALLED / name)

    def choose_tree(self):
        self.environment["PYTHONPATH"] = str(self.directory / "tree")
        return self.directory / "tree"

    def child(self, call, **others):
        """What probe.py prints, when the launched program starts it with these arguments."""
        program = f"import os, subprocess, sys; python = sys.executable; subprocess.run({call})"
        return self.launch("-c", program, **others).strip()

    def test_the_program_sees_what_plain_python_shows_it(self):
        self.write("folder/script.py", SELF_PORTRAIT)
        self.write("folder/__main__.py", SELF_PORTRAIT)
        self.write("bare", "#!/no/such/python\n" + SELF_PORTRAIT, 0o755)
        for program in (["folder/script.py"], ["folder"], ["bare"], ["-m", "folder.script"]):
            plain = self.run_python("-Werror", "-u", *program, "-m", "a b", code=7)
            for way in (["-u", "-m", "plait.launch"], ["-um", "plait.launch"], ["-umplait.launch"]):
                launched = self.run_python("-Werror", *way, *program, "-m", "a b", code=7)
                self.assertEqual((launched, self.errors), (plain, ""))

    def test_a_launchers_argument_goes_to_the_script(self):
        self.write("script.py", "import sys; print(*sys.argv)")
        self.assertEqual(
            self.launch("--local_rank=1", "script.py", "x"), "script.py --local_rank=1 x\n"
        )

    def test_pythons_options_may_follow(self):
        self.assertEqual(self.launch("-O", "-c", f"assert False; {PROBE}"), "True\n")

    def test_a_program_may_call_it(self):
        caller = "import plait.launch; plait.launch.main()"
        self.assertEqual(self.run_python("-c", caller, "probe.py"), "True\n")

    def test_children_and_their_children(self):
        self.assertEqual(self.child("[python, 'probe.py']"), "True")
        self.assertEqual(self.child("f'{python} probe.py', shell=True"), "True")
        self.assertEqual(self.child("[python, '-m', 'plait.launch', 'probe.py']"), "True")

    def test_a_child_that_gets_only_pythonpath_as_on_deepspeeds_other_hosts(self):
        variables = "{'PYTHONPATH': '.:' + os.environ['PYTHONPATH']}"
        self.assertEqual(self.child(f"[python, 'probe.py'], env={variables}"), "True")

    def test_a_child_can_opt_out(self):
        for value in ("0", "False", ""):
            variables = f"os.environ | {{'PLAIT_LAUNCH': '{value}'}}"
            self.assertEqual(self.child(f"[python, 'probe.py'], env={variables}"), "False")

    def test_nothing_happens_without_it(self):
        program = "import sys; print('_plait_startup' in sys.modules); import plait; " + PROBE
        self.assertEqual(self.run_python("-c", program), "False\nFalse\n")

    def test_any_order_of_imports(self):
        for first in ("import plait", "import importlib.util as u; u.find_spec('torch')"):
            self.assertEqual(self.launch("-c", f"{first}; {PROBE}"), "True\n")

    def test_the_users_sitecustomize_still_runs(self):
        self.write(self.site / "sitecustomize.py", "print('mine'); mark = 5")
        output = self.launch("-c", f"import sitecustomize; print(sitecustomize.mark); {PROBE}")
        self.assertEqual(output.splitlines()[-3:], ["mine", "5", "True"])

    def test_commands(self):
        script = f'#!/bin/sh\necho "$@"; exec {self.python} probe.py'
        self.write("env/bin/tool", script, 0o755)
        self.write("tool/settings.yaml", "")
        self.write("job.sh", script, 0o755)
        for command in ("tool", "job.sh", "./job.sh"):
            self.assertEqual(self.launch(command, "--flag"), "--flag\nTrue\n")
        self.assertEqual(
            self.launch("env", "python", "probe.py", PATH=f"env/bin:{os.defpath}"), "True\n"
        )

    def test_mistakes_are_named(self):
        self.write("broken.sh", "#!/no/such/shell", 0o755)
        for arguments, message in (
            (["trian.py"], "there is no script or command 'trian.py'"),
            (["broken.sh"], "cannot run"),
            (["-m"], "-m MODULE"),
            (["--nproc-per-node=2", "probe.py"], "'--nproc-per-node=2' is no option"),
            (["--", "trian.py"], "there is no script or command 'trian.py'"),
            ([], "SCRIPT"),
        ):
            self.launch(*arguments, code=2)
            self.assertIn(message, self.errors)
        self.run_python("-S", "-m", "plait.launch", "probe.py", code=2, PYTHONPATH=str(self.tree))
        self.assertIn("-S", self.errors)


class InSitePackages(OnPythonPath):
    def choose_tree(self):
        self.environment.pop("PYTHONPATH", None)
        return self.site

    def test_children_that_ignore_or_replace_pythonpath(self):
        self.assertEqual(self.child("[python, '-I', 'probe.py']"), "True")
        self.assertEqual(self.child("f'PYTHONPATH=. {python} probe.py', shell=True"), "True")

    def test_a_child_in_an_environment_without_plait(self):
        venv.create(self.directory / "other", symlinks=True)
        shutil.copytree(self.site / "torch", self.directory / "torch")
        self.assertEqual(self.child("['other/bin/python', 'probe.py']"), "True")

    def test_the_variable_alone(self):
        self.assertEqual(self.run_python("probe.py", PLAIT_LAUNCH="1"), "True\n")


if __name__ == "__main__":
    unittest.main()
