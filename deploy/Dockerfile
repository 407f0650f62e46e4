# From the repository's root: docker build -f deploy/Dockerfile -t autoscaler-adapter .
ARG BASE=debian:12-slim

FROM ${BASE} AS runtime
# The libvirt driver runs virsh, which runs ssh for a qemu+ssh:// host.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates libvirt-clients openssh-client python3 tini \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 adapter \
    && useradd --uid 65532 --gid 65532 --no-log-init --no-create-home --home-dir /tmp adapter \
    && ln --symbolic --force /app/bin/pip /usr/local/bin/pip

FROM runtime AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /src
COPY constraints.txt pyproject.toml README.md ./
COPY autoscaler_adapter autoscaler_adapter
# A read-only file system cannot keep the bytecode that Python would compile at each start.
ENV PATH=/app/bin:$PATH UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON=/app
# py-rattler is large, and only installs the private MongoDB, which is not for containers.
RUN python3 -m venv /app \
    && pip install -c constraints.txt uv \
    && uv pip install -c constraints.txt -b constraints.txt '.[all]' \
    && uv pip uninstall py-rattler uv

FROM runtime
COPY --from=build /app /app
ENV PATH=/app/bin:$PATH \
    HOME=/tmp \
    LANG=C.UTF-8 \
    AUTOSCALER_ADAPTER_CONFIG=/etc/autoscaler-adapter/adapter.yaml
# A number, since Kubernetes cannot check a name against runAsNonRoot.
USER 65532:65532
EXPOSE 8086 8087
# tini reaps what a driver's program leaves behind. It signals the adapter alone, which gives
# those programs time to finish.
ENTRYPOINT ["tini", "--", "autoscaler-adapter"]
CMD ["serve"]
