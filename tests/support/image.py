"""Container images, built by buildah as root, with no engine and no registry."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import platformdirs

CHECKOUT = Path(__file__).parents[2]
IMAGE = "localhost/autoscaler-adapter:test"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BASE = "localhost/debian:12"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def missing():
    """What a build needs that this machine lacks."""
    packages = [name for name in ("buildah", "mmdebstrap") if not shutil.which(name)]
    return [*packages, "root"] if os.geteuid() else packages


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout.strip()


def debian_root(archive, *options):
    """Make a small Debian 12 in a tar archive, unless it is there already."""
    if not archive.exists():
        partial = archive.with_name(f"partial-{os.getpid()}.tar")
        apt = ['Acquire::Check-Valid-Until "false"', 'Acquire::Check-Date "false"']  # for mirrors
        dpkg = ["force-unsafe-io", "path-exclude=/usr/share/doc/*", "path-exclude=/usr/share/man/*"]
        command = ["unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=apt"]
        command += [*(f"--aptopt={o}" for o in apt), *(f"--dpkgopt={o}" for o in dpkg)]
        run(*command, *options, "bookworm", partial)
        partial.rename(archive)
    return archive


class Images:
    """An image store in a folder of its own."""

    def __init__(self, folder):
        self._storage = [f"--root={folder}/storage", f"--runroot={folder}/run"]

    def buildah(self, *arguments):
        return run("buildah", *self._storage, "--storage-driver=vfs", *arguments)

    def from_files(self, name, root, *config):
        """An image of one layer, from a folder or an archive. `config` is for `buildah config`."""
        container = self.buildah("from", "scratch")
        self.buildah("add", "--quiet", container, root, "/")
        self.buildah("config", f"--env=PATH={PATH}", *config, container)
        self.buildah("commit", "--quiet", "--rm", container, name)
        return name

    def build_adapter(self):
        """The product's image, from its Dockerfile, on a local equivalent of debian:12-slim."""
        cache = platformdirs.user_cache_path("autoscaler-adapter", ensure_exists=True)
        root = debian_root(cache / "debian-12-base.tar", "--include=ca-certificates")
        # The build trusts what this machine does, which may be a proxy. A volume is in no layer.
        trust = [f"--env={name}={CA_BUNDLE}" for name in ("PIP_CERT", "SSL_CERT_FILE")]
        self.from_files(BASE, root, *trust)
        self.buildah(
            *["build", "--isolation=chroot", "--pull-never", f"--tag={IMAGE}"],
            *[f"--build-arg=BASE={BASE}", f"--volume={CA_BUNDLE}:{CA_BUNDLE}:ro"],
            f"--file={CHECKOUT}/deploy/Dockerfile",
            f"--ignorefile={CHECKOUT}/deploy/Dockerfile.dockerignore",
            CHECKOUT,
        )
        return IMAGE

    def config(self, name):
        return json.loads(self.buildah("inspect", "--type=image", name))["OCIv1"]["config"]

    def root(self, name):
        """The image's files, as a new container has them."""
        return Path(self.buildah("mount", self.buildah("from", "--pull-never", name)))

    def export(self, name, archive):
        """Write it in the form that `ctr images import` reads."""
        archive.unlink(missing_ok=True)
        self.buildah("push", "--quiet", name, f"docker-archive:{archive}:{name}")
        return archive
