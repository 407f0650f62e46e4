"""The controller that replaces machines."""

from autoscaler_adapter.kube.cluster import KubeCluster
from autoscaler_adapter.kube.nodes import Nodes
from autoscaler_adapter.reconcile.controller import Controller, Round
from autoscaler_adapter.reconcile.replacer import Replacer


class ReplacementController(Controller):
    def __init__(self, cluster: str) -> None:
        self._replacer = Replacer(cluster)
        self._watch: Nodes | None = None

    async def reconcile(self, context: Round) -> None:
        if context.nodes is not self._watch:
            self._watch = context.nodes
            self._replacer.forget()
        await self._replacer.run(context, context.specs, KubeCluster(context.kube, context.nodes))
        self.error, self.due_at = self._replacer.error, self._replacer.due_at
