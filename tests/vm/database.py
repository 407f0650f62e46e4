"""A MongoDB of one member, which the chart is given. In an emulated guest, it starves the rest."""

import pymongo

from tests.support.tools import tool
from tests.vm.folders import SCRATCH, empty
from tests.vm.host import ADDRESS

URI = f"mongodb://{ADDRESS}/?replicaSet=lab"


def start(host):
    flags = ["--replSet=lab", f"--bind_ip={ADDRESS}", "--nounixsocket", "--quiet"]
    host.serve(tool("mongod"), *flags, f"--dbpath={empty(SCRATCH / 'mongodb')}")
    with pymongo.MongoClient(ADDRESS, directConnection=True, timeoutMS=120_000) as client:
        config = {"_id": "lab", "members": [{"_id": 0, "host": ADDRESS}]}
        client.admin.command("replSetInitiate", config)
