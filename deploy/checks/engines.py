"""Two ways to build and run an image. Containers share this machine's network, and have a read-only root."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.programs import ROOT


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout.strip()


def succeeds(*command):
    return shutil.which(command[0]) is not None and subprocess.run(command, capture_output=True).returncode == 0


class Docker:
    def __init__(self):
        self._images = []

    def build(self, image, *arguments):
        subprocess.run(["docker", "build", f"--tag={image}", *arguments], check=True, cwd=ROOT)
        self._images.append(image)

    def config(self, image):
        return json.loads(output("docker", "image", "inspect", image))[0]["Config"]

    def command(self, image, argv, environment, mounts):
        options = [f"--env={name}={value}" for name, value in environment.items()]
        options += [f"--volume={source}:{target}" for target, source in mounts.items()]
        options += ["--rm", "--network=host", "--read-only", f"--entrypoint={argv[0]}"]
        return ["docker", "run", *options, image, *argv[1:]]

    def terminate(self, process):
        process.terminate()

    def close(self):
        for image in reversed(self._images):
            output("docker", "rmi", "--force", image)


class Buildah:
    """Needs no engine and no image registry, but root on Debian: the base image is made with debootstrap."""

    BASE = "localhost/torchless-slim-base"
    _BUILDAH = ("buildah", "--storage-driver=vfs")

    def __init__(self):
        self._containers = {}
        if not all(map(shutil.which, ("buildah", "bwrap", "debootstrap"))):
            output("apt-get", "update")
            output("apt-get", "install", "--yes", "buildah", "bubblewrap", "debootstrap")
        if not succeeds(*self._BUILDAH, "inspect", "--type=image", self.BASE):
            self._make_base()

    def build(self, image, *arguments):
        # The build reaches packages the way this machine does.
        settings = [path for path in ("/etc/ssl/certs/ca-certificates.crt", "/etc/pip.conf") if Path(path).exists()]
        options = [f"--volume={path}:{path}:ro" for path in settings]
        options += ["--isolation=chroot", "--format=docker", "--pull-never", f"--build-arg=BASE={self.BASE}"]
        subprocess.run([*self._BUILDAH, "bud", *options, f"--tag={image}", *arguments], check=True, cwd=ROOT)
        self._containers[image] = output(*self._BUILDAH, "from", "--pull-never", image)

    def config(self, image):
        return json.loads(output(*self._BUILDAH, "inspect", "--type=image", image))["Docker"]["config"]

    def command(self, image, argv, environment, mounts):
        config = self.config(image)
        options = ["--ro-bind", output(*self._BUILDAH, "mount", self._containers[image]), "/"]
        options += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/", "--unshare-pid", "--as-pid-1", "--clearenv"]
        for name, value in (dict(item.split("=", 1) for item in config["Env"]) | environment).items():
            options += ["--setenv", name, value]
        for target, source in mounts.items():
            options += ["--bind", str(source), target]
        user, group = config["User"].split(":")
        return ["bwrap", *options, "setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", *argv]

    def terminate(self, process):
        for first in psutil.Process(process.pid).children():  # bwrap passes no signal on
            first.terminate()

    def close(self):
        for image, container in reversed(self._containers.items()):
            output(*self._BUILDAH, "rm", container)
            output(*self._BUILDAH, "rmi", image)

    def _make_base(self):
        output("apt-get", "update")
        mirror = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
        with tempfile.TemporaryDirectory() as parent:
            root = Path(parent, "root")
            output("debootstrap", "--variant=minbase", "--include=python3-venv,ca-certificates", "trixie", root, mirror)
            for unused in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale", "usr/share/man"):
                shutil.rmtree(root / unused)  # as Debian's slim images do
            container = output(*self._BUILDAH, "from", "scratch")
            output(*self._BUILDAH, "add", container, root, "/")
            output(*self._BUILDAH, "commit", "--rm", container, self.BASE)
