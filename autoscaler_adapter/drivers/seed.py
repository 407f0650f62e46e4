"""The disk image from which cloud-init's NoCloud data source reads a machine's user data."""

import io
import json


def seed_image(*, instance_id: str, hostname: str, user_data: str) -> bytes:
    """An ISO 9660 image. cloud-init runs the user data once for each `instance_id`."""
    from pycdlib.pycdlib import PyCdlib

    # JSON is YAML in which a name like `1e3` or `no` stays text.
    meta_data = json.dumps({"instance-id": instance_id, "local-hostname": hostname})
    iso = PyCdlib()
    # Plain ISO 9660 has no lower case or hyphens. Rock Ridge and Joliet carry the real names.
    iso.new(vol_ident="CIDATA", rock_ridge="1.09", joliet=3)
    for name, text in (("meta-data", meta_data), ("user-data", user_data)):
        content = text.encode()
        plain_name = f"/{name.replace('-', '').upper()}.;1"
        iso.add_fp(io.BytesIO(content), len(content), plain_name, name, joliet_path=f"/{name}")
    image = io.BytesIO()
    iso.write_fp(image)
    iso.close()
    return image.getvalue()
