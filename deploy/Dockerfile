# From the repository's root: docker build -f deploy/Dockerfile -t autoscaler-adapter .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt uv
# A read-only file system cannot keep the bytecode that Python would compile at each start.
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
COPY pyproject.toml README.md ./
COPY autoscaler_adapter autoscaler_adapter
RUN uv venv --python python3 /app \
    && uv pip install --python /app -c constraints.txt -b constraints.txt '.[all]'

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 adapter \
    && useradd --uid 65532 --gid 65532 --no-log-init --no-create-home --home-dir /tmp adapter
COPY --from=build /app /app
ENV PATH=/app/bin:$PATH \
    HOME=/tmp \
    AUTOSCALER_ADAPTER_CONFIG=/etc/autoscaler-adapter/adapter.yaml
# A number, since Kubernetes cannot check a name against runAsNonRoot.
USER 65532:65532
EXPOSE 8086 8087
# tini reaps what a driver's program leaves behind. It signals the adapter alone, which gives
# those programs time to finish.
ENTRYPOINT ["tini", "--", "autoscaler-adapter"]
CMD ["serve"]
