# Any image with Python 3.11 or later as `python3`, and its venv module.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/torchless
COPY pyproject.toml README.md /source/
COPY runtime /source/runtime
COPY service /source/service
RUN /opt/torchless/bin/pip install --no-cache-dir /source && /opt/torchless/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/torchless /opt/torchless
RUN install --directory --owner 10001 --group 10001 /var/cache/torchless && mkdir /models
ENV PATH=/opt/torchless/bin:/usr/local/bin:/usr/bin:/bin \
    TORCHLESS_HOST=0.0.0.0 \
    TORCHLESS_MODEL_ROOT=/models \
    TORCHLESS_CACHE_DIR=/var/cache/torchless
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["torchless"]
CMD ["serve", "/models"]
