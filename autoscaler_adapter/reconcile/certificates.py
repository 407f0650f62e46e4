"""The controller that looks up the certificate requests of machines that have not registered."""

import math
import time
from functools import partial

from autoscaler_adapter.core.nodes.certificates import record_requests, to_explain
from autoscaler_adapter.kube.certificates import kubelet_requests
from autoscaler_adapter.kube.client import KubeError
from autoscaler_adapter.reconcile.controller import Controller, Round

_LONGEST_INTERVAL = 30.0


class CertificateController(Controller):
    async def reconcile(self, context: Round) -> None:
        store = context.store
        specs = [spec for spec in context.specs.values() if any(to_explain(store.pool(spec.name)))]
        if not specs:
            self.due_at = math.inf
            return
        if time.monotonic() < self.due_at < math.inf:
            return
        interval = min(_LONGEST_INTERVAL, *(spec.timeouts.join for spec in specs))
        try:
            requests = await kubelet_requests(context.kube)
        except KubeError as error:
            if not error.refused:
                return  # what is known stays, and the watch on Nodes reports the outage
            requests = None  # the right is optional
        finally:
            self.due_at = time.monotonic() + interval
        for spec in specs:
            record = partial(record_requests, spec=spec, requests=requests)
            if record(store.pool(spec.name), time.time()):
                await context.write(spec.name, record)
