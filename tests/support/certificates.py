"""Throwaway authorities and certificates, and a folder that changes as a Kubernetes mount does."""

import ipaddress
import shutil
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    private_key: object

    @property
    def cert(self):
        return self.certificate.public_bytes(PEM)

    @property
    def key(self):
        return self.key_under(serialization.NoEncryption())

    @property
    def end_at(self):
        return self.certificate.not_valid_after_utc.timestamp()

    def key_under(self, encryption):
        return self.private_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)

    def issue(self, common_name, *other_names, days=30, key=None, ca=False):
        """`other_names` are SANs, such as `x509.DNSName("a")`. Negative `days` are in the past."""
        return _identity(self, common_name, other_names, days, key, ca)

    def server_files(self, client_ca=None, **options):
        """A new server certificate, under the file names of a Kubernetes TLS Secret."""
        server = self.issue("adapter", LOOPBACK, **options)
        return {"tls.crt": server.cert, "tls.key": server.key, "ca.crt": (client_ca or self).cert}

    def credentials(self, client=None):
        """For a channel that trusts this authority, and presents `client`."""
        return grpc.ssl_channel_credentials(
            self.cert, client and client.key, client and client.cert
        )


def authority(name="test-ca", days=365):
    return _identity(None, name, (), days, None, ca=True)


def _identity(issuer, common_name, other_names, days, key, ca):
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=10),
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
    if other_names:
        builder = builder.add_extension(x509.SubjectAlternativeName(other_names), critical=False)
    return Identity(builder.sign(issuer.private_key if issuer else key, hashes.SHA256()), key)


def mount(folder, files):
    """Put `files` in `folder` as the kubelet does: each is a symlink through `..data`."""
    version = folder / f"..{uuid.uuid4().hex}"
    version.mkdir(parents=True)
    for name, content in files.items():
        (version / name).write_bytes(content)
    data = folder / "..data"
    old = data.resolve() if data.exists() else None
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if old:
        shutil.rmtree(old)


def tls_section(folder, allowed=("cluster-autoscaler",)):
    """The value of `grpc.tls` for `server_files` in `folder`."""
    paths = {"cert": "tls.crt", "key": "tls.key", "clientCA": "ca.crt"}
    return {key: str(folder / name) for key, name in paths.items()} | {"allowedClients": [*allowed]}
