# An image with programs baked in and already compiled. The build context is the folder that holds them:
#   docker build --file deploy/baked.Dockerfile --tag my-models path/to/models
ARG IMAGE=torchless
FROM ${IMAGE}
COPY --chown=10001:0 . /models
RUN torchless compile /models
