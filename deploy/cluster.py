"""Runs a small Flink or Spark cluster and its Beam job server, on loopback, until Ctrl-C.

    python deploy/cluster.py flink

Once the cluster is ready, this prints one line: the Beam options that submit to it. Its two task
managers or executors start their SDK workers with the Python that runs this script. It needs
JDK 17 and Maven, which fetches the jars into .tools/ on first use.
"""

import argparse
import contextlib
import hashlib
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
HOST = "127.0.0.1"
WORKERS = 2
_PORTS = iter(random.sample(range(20_000, 32_000), 100))
SPARK_PARTS = ("sql", "streaming", "sql-api", "common-utils", "unsafe")
ARTIFACTS = {
    "flink": ["org.apache.beam:beam-runners-flink-1.20:2.77.0", "org.slf4j:slf4j-simple:2.0.16"],
    "spark": [
        "org.apache.beam:beam-runners-spark-3:2.77.0",
        *(f"org.apache.spark:spark-{part}_2.12:3.5.10" for part in SPARK_PARTS),
    ],
}
OPENED = "lang lang.invoke io net nio util util.concurrent util.concurrent.atomic"
JVM = [
    *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED.split()),
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "-Djava.net.preferIPv4Stack=true",
    # The JVMs only pass bytes along, so a quick start is worth more than peak speed.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
]
# Does the part of Beam's `boot` program that matters outside a container.
BOOT = """
import argparse, os, grpc
from google.protobuf import json_format
from apache_beam.portability.api import beam_provision_api_pb2 as api, beam_provision_api_pb2_grpc
from apache_beam.runners.worker import sdk_worker_main
parser = argparse.ArgumentParser()
parser.add_argument("--id")
parser.add_argument("--provision_endpoint")
args, _ = parser.parse_known_args()
with grpc.insecure_channel(args.provision_endpoint) as channel:
    ask = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel).GetProvisionInfo
    info = ask(api.GetProvisionInfoRequest(), metadata=[("worker_id", args.id)]).info
os.environ.update(
    WORKER_ID=args.id,
    PIPELINE_OPTIONS=json_format.MessageToJson(info.pipeline_options),
    CONTROL_API_SERVICE_DESCRIPTOR=str(info.control_endpoint),
    LOGGING_API_SERVICE_DESCRIPTOR=str(info.logging_endpoint),
    RUNNER_CAPABILITIES=" ".join(info.runner_capabilities),
)
sdk_worker_main.main([])
"""
# Beam's Java servers ignore the host that they are given, listen on all interfaces, and run any
# command for any caller. No option changes that, so this makes a class to go before Beam's own.
LOOPBACK = """
import java.io.File;
import java.net.*;
import net.bytebuddy.ByteBuddy;
import net.bytebuddy.asm.Advice;
import net.bytebuddy.matcher.ElementMatchers;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.netty.NettyServerBuilder;

public class Loopback {
  @Advice.OnMethodEnter
  static void bind(@Advice.Argument(value = 0, readOnly = false) SocketAddress address) {
    if (address instanceof InetSocketAddress any) {
      address = new InetSocketAddress(InetAddress.getLoopbackAddress(), any.getPort());
    }
  }

  public static void main(String[] args) throws Exception {
    new ByteBuddy()
        .redefine(NettyServerBuilder.class)
        .visit(Advice.to(Loopback.class).on(ElementMatchers.named("forAddress")))
        .make()
        .toJar(new File("loopback.jar"));
  }
}
"""


def fetch(engine: str) -> Path:
    """Fetches the engine's jars, and returns a folder that has them in `jars`, as Spark expects."""
    version = hashlib.sha256(repr((ARTIFACTS[engine], LOOPBACK)).encode()).hexdigest()[:8]
    home = TOOLS / f"{engine}-{version}"
    if not (complete := home / "RELEASE").exists():
        entry = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
        needs = "".join(
            f"<dependency>{entry(*a.split(':'))}</dependency>" for a in ARTIFACTS[engine]
        )
        home.mkdir(parents=True, exist_ok=True)
        (home / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{entry('local', engine, 0)}"
            f"<dependencies>{needs}</dependencies></project>"
        )
        print(f"Fetching {engine} into {home}", file=sys.stderr)
        (home / "Loopback.java").write_text(LOOPBACK)
        for command in (
            ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"],
            ["java", "-cp", "jars/*", "Loopback.java"],
        ):
            if subprocess.run(command, cwd=home, stdout=sys.stderr).returncode:
                sys.exit(f"`{shlex.join(command)}` failed in {home}. Its reason is above.")
        complete.touch()
    return home


class Cluster(contextlib.ExitStack):
    """Java processes, which end with the context, along with the workers that they started."""

    def __init__(self, home: Path, folder: Path) -> None:
        super().__init__()
        self.home, self.folder = home, folder
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.jvm = [*JVM, f"-Djava.io.tmpdir={folder}"]
        self.class_path = f"{home}/loopback.jar:{home}/jars/*"
        self.environment = dict(os.environ)

    def java(self, name: str, *arguments: object) -> None:
        command = ["java", *self.jvm, "-Xmx2g", "-cp", self.class_path, *arguments]
        with (self.folder / f"{name}.log").open("w") as log:
            process = self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(kill_group, process)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for(self, name: str, text: str) -> None:
        deadline = time.monotonic() + 180
        while text not in self.log(name):
            ended = [key for key, process in self.processes.items() if process.poll() is not None]
            if ended or time.monotonic() > deadline:
                failed = [*ended, name][0]
                sys.exit(f"{self.log(failed)[-4000:]}\nThe cluster's {failed} did not start.")
            time.sleep(0.1)

    def job_server(self, *arguments: object) -> int:
        port = free_port()
        ports = ["--job-port", port, "--artifact-port", 0, "--expansion-port", -1]
        self.java("jobserver", *arguments, "--job-host", HOST, *ports)
        return port


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def free_port() -> int:
    """A free port below those that the system hands out, which could be taken before Java binds."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    sys.exit("No port is free.")


def flink(cluster: Cluster) -> tuple[int, list[str]]:
    rest = free_port()
    addresses = "jobmanager.rpc.address taskmanager.host rest.address rest.bind-address"
    # Flink's own start scripts would work these sizes out, but they are not among its jars.
    sizes = {"task.heap": 1536, "task.off-heap": 0, "managed": 1024, "jvm-metaspace": 256}
    sizes |= {"framework.heap": 128, "framework.off-heap": 128}
    bounds = {
        f"{part}.{end}": 256 for part in ("network", "jvm-overhead") for end in ("min", "max")
    }
    settings = {
        **dict.fromkeys(
            [*addresses.split(), "jobmanager.bind-host", "taskmanager.bind-host"], HOST
        ),
        **{f"taskmanager.memory.{part}.size": f"{size}m" for part, size in sizes.items()},
        **{f"taskmanager.memory.{part}": f"{size}m" for part, size in bounds.items()},
        "jobmanager.rpc.port": free_port(),
        "rest.port": rest,
        "taskmanager.cpu.cores": 1,
        # A job is spread over all task managers, and still fits once one of them is lost.
        "taskmanager.numberOfTaskSlots": WORKERS,
        "taskmanager.load-balance.mode": "SLOTS",
        # Each result would take 512 network buffers, and a writer has dozens of results.
        "taskmanager.network.sort-shuffle.min-buffers": 16,
        # Without this, Flink gives a batch job up when a task manager dies.
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 2,
        "restart-strategy.fixed-delay.delay": "5s",
        "heartbeat.interval": "1s",
        "pekko.ask.timeout": "60s",
        "classloader.resolve-order": "parent-first",
    }
    (cluster.folder / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
    runtime, config = "org.apache.flink.runtime", ["--configDir", cluster.folder]
    cluster.java("jobmanager", f"{runtime}.entrypoint.StandaloneSessionClusterEntrypoint", *config)
    names = [f"taskmanager-{number}" for number in range(WORKERS)]
    for name in names:
        cluster.java(name, f"{runtime}.taskexecutor.TaskManagerRunner", *config)
    port = cluster.job_server(
        "org.apache.beam.runners.flink.FlinkJobServerDriver",
        *("--flink-master", f"{HOST}:{rest}", "--flink-conf-dir", cluster.folder),
    )
    for name in names:
        cluster.wait_for(name, "Successful registration at resource manager")
    return port, [f"--parallelism={WORKERS}"]


def spark(cluster: Cluster) -> tuple[int, list[str]]:
    master = f"spark://{HOST}:{(master_port := free_port())}"
    cluster.environment |= {
        "SPARK_HOME": str(cluster.home),
        "SPARK_SCALA_VERSION": "2.12",
        "SPARK_LOCAL_IP": HOST,
        "SPARK_LOCAL_HOSTNAME": HOST,
    }
    settings = {
        "org.apache.logging.log4j.level": "INFO",
        "spark.ui.enabled": "false",
        "spark.executor.extraJavaOptions": shlex.join(cluster.jvm),
        "spark.executor.extraClassPath": cluster.home / "loopback.jar",
        "spark.default.parallelism": WORKERS,
        # Or the first executor to start could take a small job for itself.
        "spark.cores.max": WORKERS,
        "spark.scheduler.minRegisteredResourcesRatio": 1,
    }
    cluster.jvm += [f"-D{key}={value}" for key, value in settings.items()]
    deploy, local = "org.apache.spark.deploy", ["--host", HOST, "--webui-port", 0]
    cluster.java("master", f"{deploy}.master.Master", *local, "--port", master_port)
    port = cluster.job_server(
        "org.apache.beam.runners.spark.SparkJobServerDriver", "--spark-master-url", master
    )
    cluster.wait_for("master", "I have been elected leader")
    names = [f"worker-{number}" for number in range(WORKERS)]
    for name in names:
        share = ["--cores", 1, "--memory", "2g", "--work-dir", cluster.folder / name]
        cluster.java(name, f"{deploy}.worker.Worker", *local, *share, master)
    for name in names:
        cluster.wait_for(name, "Successfully registered with master")
    return port, []


ENGINES: dict[str, Callable[[Cluster], tuple[int, list[str]]]] = {"flink": flink, "spark": spark}


def serve(engine: str, home: Path, folder: Path) -> None:
    boot = folder / "boot"
    boot.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", BOOT])} "$@"\n')
    boot.chmod(0o700)
    with Cluster(home, folder) as cluster:
        port, own = ENGINES[engine](cluster)
        cluster.wait_for("jobserver", "JobService started")
        print(f"{engine} is ready, and logs to {folder}. Ctrl-C stops it.", file=sys.stderr)
        options = [
            "--runner=PortableRunner",
            f"--job_endpoint={HOST}:{port}",
            "--environment_type=PROCESS",
            f"--environment_options=process_command={boot}",
            # Or each stage of a job starts Python again.
            "--environment_cache_millis=60000",
            # The workers share this Python, so a list of its packages would serve nobody.
            "--experiments=disable_logging_submission_environment",
        ]
        print(shlex.join([*options, *own]), flush=True)
        cluster.processes["jobserver"].wait()
        sys.exit(f"{cluster.log('jobserver')[-4000:]}\nThe job server has stopped.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--fetch", action="store_true", help="fetch the jars, and start nothing")
    args = parser.parse_args()
    if missing := [program for program in ("java", "mvn") if not shutil.which(program)]:
        sys.exit(f"Needs {' and '.join(missing)} on the PATH. Install JDK 17 and Maven.")
    home = fetch(args.engine)
    if not args.fetch:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        with (
            contextlib.suppress(KeyboardInterrupt),
            tempfile.TemporaryDirectory(prefix=f"{args.engine}-") as folder,
        ):
            serve(args.engine, home, Path(folder))


if __name__ == "__main__":
    main()
