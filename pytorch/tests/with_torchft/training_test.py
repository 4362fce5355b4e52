"""Trains three replicas under torchft's lighthouse. Each in turn is killed, and comes back."""

import collections
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

REPLICAS = 3


class Training(unittest.TestCase):
    def start(self, *command):
        process = subprocess.Popen([str(each) for each in command], stderr=self.errors)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def start_replica(self, number):
        script = Path(__file__).with_name("replica.py")
        return self.start(sys.executable, script, number, f"http://{self.address}", self.folder)

    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.folder = Path(directory.name)
        self.errors = (self.folder / "errors").open("a")
        self.addCleanup(self.errors.close)
        # Only a server that asks for this port by its number can take it.
        holder = socket.socket()
        self.addCleanup(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{holder.getsockname()[1]}"
        self.start(
            Path(sys.executable).with_name("torchft_lighthouse"),
            *("--bind", self.address, "--min_replicas", 2),
            *("--quorum_tick_ms", 10, "--heartbeat_timeout_ms", 2000),
        )

    def printed(self):
        return (self.folder / "errors").read_text()[-20000:]

    def records(self, process, having):
        log = self.folder / f"log {process.pid}"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [each for each in map(json.loads, lines) if having in each]

    def await_steps(self, replicas):
        """Until all of them, and no other, have taken ten more steps together."""

        def counts():
            steps = [self.records(each, "step") for each in replicas]
            return [sum(step["replicas"] == len(replicas) for step in each) for each in steps]

        before, deadline = counts(), time.monotonic() + 300
        while any(now < then + 10 for now, then in zip(counts(), before, strict=True)):
            if time.monotonic() > deadline or any(each.poll() is not None for each in replicas):
                self.fail(f"training has stopped:\n{self.printed()}")
            time.sleep(0.1)

    def test_killed_replicas_come_back_with_the_same_weights(self):
        replicas = [self.start_replica(number) for number in range(REPLICAS)]
        everyone = list(replicas)
        self.await_steps(replicas)
        for number in range(REPLICAS):
            victim = replicas.pop(number)
            (self.folder / f"kill {victim.pid}").touch()
            self.assertEqual(victim.wait(60), -signal.SIGKILL)
            self.await_steps(replicas)
            for survivor in replicas:
                errors = [each["error"] for each in self.records(survivor, "error")]
                self.assertRegex(errors[-1], r"allreduce .* rank \d died")
            replicas.insert(number, self.start_replica(number))
            everyone.append(replicas[number])
            self.await_steps(replicas)

        last = self.records(replicas[0], "step")[-1]["step"] + 300
        (self.folder / "draft").write_text(str(last))
        (self.folder / "draft").rename(self.folder / "last")
        self.assertEqual([each.wait(120) for each in replicas], [0] * REPLICAS, self.printed())
        weights = collections.defaultdict(set)
        for step in (step for each in everyone for step in self.records(each, "step")):
            weights[step["step"]].add(step["weights"])
        for step in range(1, last + 1):
            self.assertEqual(len(weights[step]), 1, f"the weights at step {step}")
        for replica in replicas:
            end = self.records(replica, "step")[-1]
            self.assertEqual((end["step"], end["replicas"]), (last, REPLICAS))
            # It starts near 1.
            self.assertLess(end["loss"], 0.05)
        print(f"{len(everyone)} processes agreed on the weights at each of {last} steps")


if __name__ == "__main__":
    unittest.main()
