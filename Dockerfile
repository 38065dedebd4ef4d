# Any image with Python 3.11 or later as `python3`, and its venv module.
ARG BASE=python:3.13-slim
# Which build of onnxruntime to install and serve on: cpu, cuda or openvino.
ARG PROVIDER=cpu

FROM ${BASE} AS build
ARG PROVIDER
ENV PIP_NO_CACHE_DIR=1
COPY deploy/requirements/${PROVIDER}.txt /source/requirements.txt
# libonnxruntime.so is for programs in C. The Python module has all of it built in.
RUN python3 -m venv /opt/torchless \
    && /opt/torchless/bin/pip install --no-deps --only-binary :all: --requirement /source/requirements.txt \
    && find /opt/torchless -type d -name tests -prune -exec rm -r {} + \
    && find /opt/torchless -name 'libonnxruntime.so*' -delete
COPY pyproject.toml README.md LICENSE /source/
COPY runtime /source/runtime
COPY service /source/service
RUN /opt/torchless/bin/pip install --no-deps /source && /opt/torchless/bin/pip uninstall --yes pip
COPY deploy/healthcheck.py /opt/torchless/

FROM ${BASE}
# Python's own images ship the standard library without bytecode, which the server's user could never write.
RUN python3 -m compileall -q -x site-packages "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/torchless /opt/torchless
RUN mkdir /models && install --directory --owner 10001 --group 0 --mode 770 /var/cache/torchless /var/lib/torchless
ARG PROVIDER
ENV PATH=/opt/torchless/bin:/usr/local/bin:/usr/bin:/bin \
    TORCHLESS_HOST=0.0.0.0 \
    TORCHLESS_PROVIDER=${PROVIDER} \
    TORCHLESS_MODEL_ROOT=/models \
    TORCHLESS_STATE_DIR=/var/lib/torchless \
    TORCHLESS_CACHE_DIR=/var/cache/torchless
# /models and the cache are mount points too. Declared here, they would outlive an image with a model baked in, and
# hide the next one's.
VOLUME /var/lib/torchless
USER 10001:10001
# The second is for gRPC, which TORCHLESS_GRPC_PORT=8001 turns on.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=10s --start-period=15m CMD ["python3", "-I", "/opt/torchless/healthcheck.py"]
ENTRYPOINT ["torchless"]
CMD ["serve", "/models"]
