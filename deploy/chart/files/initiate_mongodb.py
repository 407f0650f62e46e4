"""Runs beside each mongod: initiates the replica set and makes its users, then idles.

It is in the pod because a mongod without users takes these commands only over loopback.
"""

import os
import signal
import sys
import time
from pathlib import Path

from pymongo import MongoClient
from pymongo.errors import OperationFailure, PyMongoError

AUTHENTICATION_FAILED = 18

address, members, database, credentials = sys.argv[1:]


def connect(host, **login):
    return MongoClient(host, directConnection=True, timeoutMS=30_000, **login)


def secret(key):
    return Path(credentials, key).read_text().strip()


def hello(host):
    with connect(host) as client:
        return client.admin.command("hello")


def can_log_in(user, key):
    try:
        with connect(address, username=user, password=secret(key)) as client:
            client.admin.command("ping")
    except OperationFailure as error:
        if error.code != AUTHENTICATION_FAILED:
            raise
        return False
    return True


def initiate():
    hosts = members.split(",")
    # A first member that has lost its volume must wait to be found, not found a second set.
    if not any("setName" in hello(host) for host in hosts):
        config = {"_id": "adapter", "members": [{"_id": n, "host": h} for n, h in enumerate(hosts)]}
        with connect(address) as client:
            client.admin.command("replSetInitiate", config)


def make_users():
    if not can_log_in("root", "rootPassword"):
        with connect(address) as client:
            client.admin.command("createUser", "root", pwd=secret("rootPassword"), roles=["root"])
    with connect(address, username="root", password=secret("rootPassword")) as client:
        exists = client.admin.command("usersInfo", "adapter")["users"]
        client.admin.command(
            "updateUser" if exists else "createUser",
            "adapter",
            pwd=secret("password"),
            roles=[{"role": "readWrite", "db": database}],
        )


def is_set_up():
    """Take the next step, if it is this member's to take."""
    state = hello(address)
    if "setName" not in state:
        if os.environ["POD_NAME"].endswith("-0"):
            initiate()
        return False
    if state["isWritablePrimary"]:
        make_users()
        return True
    # A secondary goes on looking, since it may be elected before the users exist.
    if not can_log_in("adapter", "password"):
        return False
    with connect(address, username="adapter", password=secret("password")) as client:
        roles = client.admin.command("connectionStatus")["authInfo"]["authenticatedUserRoles"]
    return {"role": "readWrite", "db": database} in roles


signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process has no default
said = None
while True:
    try:
        if is_set_up():
            break
    except PyMongoError as error:
        # PyMongo appends its settings, and its whole view of the replica set.
        cause = str(error).split(" (configured timeouts")[0].split(", Timeout:")[0]
        if cause != said:
            print(f"waiting for the members: {cause}")
        said = cause
    time.sleep(1)
print("the replica set is ready")
signal.pause()
