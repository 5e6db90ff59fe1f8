# Build from the repository's root: docker build -f docker/Dockerfile --target gateway .
FROM python:3.14-slim-trixie AS base

FROM base AS build
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
WORKDIR /source
COPY . .
RUN python -m venv /opt/build \
    && /opt/build/bin/pip install --constraint constraints.txt hatchling \
    && /opt/build/bin/hatchling build --target wheel --directory /wheel \
    && python -m venv /opt/blockhfl

FROM build AS agent-build
RUN /opt/blockhfl/bin/pip install --constraint constraints.txt "$(echo /wheel/*.whl)[sensor,agent,chain,tflite]"

FROM agent-build AS site-build
RUN /opt/blockhfl/bin/pip install --constraint constraints.txt "$(echo /wheel/*.whl)[all]"

# The gateway's image also runs the owner's commands.
FROM build AS gateway-build
RUN /opt/blockhfl/bin/pip install --constraint constraints.txt "$(echo /wheel/*.whl)[all]"

FROM base AS runtime
# A new volume takes this directory's owner and mode.
RUN useradd --uid 1000 --user-group --home-dir /data blockhfl \
    && install --directory --owner blockhfl --group blockhfl --mode 700 /data
ENV PATH=/opt/blockhfl/bin:$PATH PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/data/cache
WORKDIR /data
ENTRYPOINT ["blockhfl"]

FROM runtime AS capture-runtime
# Debian keeps only the latest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libcap2-bin \
    && rm -rf /var/lib/apt/lists/* \
    && install -D /usr/bin/setpriv /usr/local/libexec/setpriv \
    && setcap cap_net_raw=p /usr/local/libexec/setpriv
COPY --chmod=755 docker/with-net-raw /usr/local/bin/

FROM capture-runtime AS agent
COPY --from=agent-build /opt/blockhfl /opt/blockhfl
USER 1000:1000
CMD ["agent"]

FROM capture-runtime AS site
COPY --from=site-build /opt/blockhfl /opt/blockhfl
USER 1000:1000
ENV NUMBA_CACHE_DIR=/var/tmp/kernels XDG_STATE_HOME=/data
RUN blockhfl compile
# Numba reads only a cache that it can write. Each new container's volume starts as a copy of this directory.
VOLUME /var/tmp/kernels
CMD ["run", "--help"]

FROM runtime AS gateway
COPY --from=gateway-build /opt/blockhfl /opt/blockhfl
USER 1000:1000
EXPOSE 7443 7480
CMD ["gateway"]
